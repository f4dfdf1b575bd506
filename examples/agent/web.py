"""The agent's web server. It keeps nothing, so it can be killed at any time."""

import json
from pathlib import Path
from typing import Annotated

from agent import chat, durable
from fastapi import Body, FastAPI, Header
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse

from pgdurable_celery import RunNotFound, Signal

api = FastAPI()


@api.exception_handler(RunNotFound)
async def no_such_chat(*_):
    return JSONResponse({"detail": "There is no such chat"}, 404)


@api.get("/")
async def page():
    return FileResponse(Path(__file__).with_name("index.html"))


@api.put("/chats/{key}/messages/{message_id}")
async def send(key: str, message_id: str, text: Annotated[str, Body()]):
    """The first message starts the chat. One that is sent twice counts once."""
    await durable.aio.start(chat, key=key, signal=Signal("message", text, key=message_id))


@api.put("/chats/{key}/approvals/{question}")
async def approve(key: str, question: int, is_allowed: Annotated[bool, Body()]):
    run = await durable.aio.get(key=key)
    return await run.ask("approval", is_allowed, match=question, key=question, timeout=60)


@api.put("/chats/{key}/stop")
async def stop(key: str):
    """A late click must not stop the next answer, so the signal is not kept."""
    return await (await durable.aio.get(key=key)).signal("stop", keep=False)


@api.get("/chats/{key}/events")
async def events(key: str, last_event_id: Annotated[int, Header()] = 0):
    """A browser that reconnects sends the id of the last event that it has."""
    run = await durable.aio.get(key=key)

    async def lines():
        async for event in run.stream(after=last_event_id):
            sent = {"data": event.data, "attempt": event.attempt, "superseded": event.superseded}
            yield f"id: {event.offset}\nretry: 500\ndata: {json.dumps(sent)}\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream")
