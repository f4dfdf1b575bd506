"""The agent example, as a person uses it."""

from playwright.sync_api import expect

from pgdurable_celery.local import processes

STORY = " ".join(f"On day {day} the teapot travelled a little further." for day in range(1, 9))


def test_it_streams_stops_asks_and_outlives_a_kill(project, empty_site, page):
    agent, port = project("agent"), processes.free_port()
    empty_site.durable.migrate()
    worker = agent.worker("agent")
    server = agent.server("-m", "uvicorn", "web:api", f"--port={port}", ready="Uvicorn running")
    answers = page.locator(".agent")

    def say(text):
        page.get_by_label("Message").fill(text)
        page.get_by_role("button", name="Send").click()

    page.goto(f"http://127.0.0.1:{port}")
    say("Tell me a story")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".stopped")).to_contain_text("On")
    say("I want a <b>refund</b>")
    page.get_by_role("button", name="Allow").click()
    expect(answers.nth(2)).to_have_text("I have an answer: order 1042 is refunded.")
    assert len(answers.first.inner_text()) < len(STORY)

    say("That story again")
    expect(answers.nth(3)).to_contain_text("On day 1")
    worker.kill()
    server.kill()
    worker.start()
    server.start()
    expect(answers.nth(3)).to_have_text(STORY)
    say("Thanks")
    expect(answers.nth(4)).to_have_text("That is message 8 of our chat.")

    conversation = page.locator("main").inner_text()
    assert "<b>refund</b>" in conversation
    page.reload()
    expect(page.locator("main")).to_have_text(conversation, use_inner_text=True)
    assert [
        each.superseded for each in empty_site.durable.list()[0].stream(follow=False) if each.superseded
    ] == ["stopped", "retried"]
