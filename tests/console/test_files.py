import re
from urllib.parse import urljoin

import httpx
from starlette.applications import Starlette

from router.api.console import console_routes

_REFERENCE = re.compile(r'(?:src=|href=|from )"([^"#]+)"')


async def test_the_page_needs_exactly_the_files_that_are_served_beside_it():
    transport = httpx.ASGITransport(Starlette(routes=console_routes()))
    async with httpx.AsyncClient(transport=transport, base_url="http://baton") as http:
        paths = ["/"]
        for path in paths:
            reply = await http.get(path)
            assert reply.status_code == 200, path
            assert "default-src 'none'" in reply.headers["content-security-policy"]
            named = {urljoin(path, name) for name in _REFERENCE.findall(reply.text)}
            assert all(name.startswith("/console/") for name in named), path
            paths += named - set(paths)
        assert sorted(paths) == sorted(route.path for route in console_routes())

        script = await http.get("/console/main.js")
        assert script.headers["content-type"].startswith("text/javascript")
        known = {"if-none-match": script.headers["etag"]}
        assert (await http.get("/console/main.js", headers=known)).status_code == 304
        assert (await http.get("/console/api.js", headers=known)).status_code == 200
