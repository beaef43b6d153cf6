"""An async client of the standard library alone, which loads at once."""

import asyncio
import json
from urllib.parse import urlsplit


async def ask(base_url, api_key, text="Q"):
    url = urlsplit(base_url)
    body = json.dumps({"messages": [{"role": "user", "content": text}]})
    headers = f"Host: {url.netloc}\r\nAuthorization: Bearer {api_key}\r\nContent-Length: {len(body)}"
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    try:
        writer.write(f"POST {url.path}/chat/completions HTTP/1.0\r\n{headers}\r\n\r\n{body}".encode())
        _, _, answer = (await reader.read()).partition(b"\r\n\r\n")
    finally:
        writer.close()
    return json.loads(answer)["choices"][0]["message"]["content"]
