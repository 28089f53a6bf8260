"""The web page at `/`, with its scripts and style. These files hold no data, so they need no API key."""

from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.responses import HTMLResponse, Response
from jinja2 import Template

_FOLDER = Path(__file__).parent / "static"
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def page_router(rates: bool) -> APIRouter:
    """Return the routes of the chat page or, if `rates` is true, of the page for rating replies blind."""
    page = Template((_FOLDER / "page.html.jinja").read_text("utf-8")).render(rates=rates)
    files = {file.name: file for file in _FOLDER.iterdir() if file.suffix in _MEDIA_TYPES}
    router = APIRouter()

    @router.get("/")
    def index() -> HTMLResponse:
        return HTMLResponse(page)

    @router.get("/static/{name}")
    def static_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404, "There is no such file.")
        return Response(files[name].read_bytes(), media_type=_MEDIA_TYPES[files[name].suffix])

    return router
