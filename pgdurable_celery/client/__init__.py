"""The clients. Each call is written once, and serves both the blocking client and the one for asyncio."""
