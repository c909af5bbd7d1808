"""The page: from a request to a response, whatever the server. All its links are relative."""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import jinja2

from otel_gpu._config.settings import PROFILE_TOKEN
from otel_gpu._util import text
from otel_gpu._util.access import Access, is_cross_site
from otel_gpu._util.web import MAX_BODY, Request, Response, answer_asgi, answer_wsgi
from otel_gpu.profiling import _follow
from otel_gpu.profiling._capture import OWNER
from otel_gpu.profiling._request import REQUEST
from otel_gpu.profiling._store import model
from otel_gpu.profiling._store.folder import Folder, configured
from otel_gpu.profiling._store.model import REPORT_ID, SESSION_ID, ProfilingError
from otel_gpu.profiling._web import phrases
from otel_gpu.profiling._web.listing import Listing

T = TypeVar("T")

_SESSIONS_PER_PAGE = 10
_REPORTS_PER_PAGE = 50
_VIEWS = rf"|sessions/{SESSION_ID}|reports/{REPORT_ID}(/(timeline|download))?"
_POLICY = "default-src 'none'; style-src 'unsafe-inline' data:; img-src data:; base-uri 'none'; "
# pyinstrument's page runs its own scripts, so it gets an origin of its own, without our cookie.
_SANDBOX = _POLICY + "script-src 'unsafe-inline'; sandbox allow-scripts; frame-ancestors 'self'"


def _home(request: Request) -> str:
    return "../" * (request.path.count("/") - 1) or "./"


def _destination(request: Request) -> str:
    """The view that a form wants to go on to."""
    wanted = request.form.get("next", "")
    return wanted if re.fullmatch(_VIEWS, wanted) else ""


class Page:
    def __init__(self, token: str | None, jaeger_url: str, folder: Callable[[], Folder] = configured) -> None:
        if token is not None and not (isinstance(token, str) and token.strip()):
            raise ValueError(f"token must be a string that is not empty, or None for {PROFILE_TOKEN.name}")
        if not isinstance(jaeger_url, str) or urlsplit(jaeger_url.strip()).scheme not in ("http", "https"):
            raise ValueError(f"Jaeger's URL must begin with http:// or https://, not {jaeger_url!r}")
        token = token.strip() if token else PROFILE_TOKEN.read()
        self._access = Access(token) if token else None
        self._folder = folder
        self._templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.globals |= {"say": phrases, "text": text, "jaeger": jaeger_url.strip().rstrip("/")}

    def respond(self, request: Request) -> Response:
        try:
            return self._route(request)
        except ProfilingError as error:
            return self._message(request, 503, "Profiles can't be shown", str(error))

    def _route(self, request: Request) -> Response:
        if not request.path.startswith("/"):  # relative links need the slash
            return _redirect(f"./{quote(request.prefix.rpartition('/')[2])}/")
        route, access = request.path[1:], self._access
        is_action = route in ("login", "start", "stop", "clear")
        if not is_action and not re.fullmatch(_VIEWS, route):
            return self._not_found(request)
        if request.method not in (allowed := ("POST",) if is_action else ("GET", "HEAD")):
            response = self._message(
                request, 405, "Not allowed", f"This address takes {allowed[0]} requests."
            )
            response.headers["Allow"] = ", ".join(allowed)
            return response
        if access is None:
            advice = f"Set {PROFILE_TOKEN.name} where the service runs, or give it as token=."
            return self._message(request, 403, "This page needs a token", advice)
        if len(request.body) > MAX_BODY:
            return self._message(request, 413, "Too large", "The form holds more than this page takes.")
        if is_action and is_cross_site(request.headers):
            return self._message(request, 403, "Refused", "The form was sent from another site.")
        if route == "login":
            return self._log_in(request, access)
        scripted = access.has_bearer(request.headers)
        if not scripted and not access.has_cookie(request.headers):
            return self._ask_for_token(request, "" if is_action else route, wrong=False)
        if is_action and not scripted and not access.is_form_key(request.form.get("key", "")):
            return self._message(request, 403, "Refused", "The form did not come from this page. Reload it.")
        return self._act(request, route) if is_action else self._view(request, *route.split("/"))

    def _log_in(self, request: Request, access: Access) -> Response:
        wanted = _destination(request)
        if not access.is_token(request.form.get("token", "")):
            return self._ask_for_token(request, wanted, wrong=True)
        return Response(303, headers={"Location": f"./{wanted}", "Set-Cookie": access.cookie(request.secure)})

    def _ask_for_token(self, request: Request, wanted: str, wrong: bool) -> Response:
        response = self._render(request, "login.html", 401, next=wanted, wrong=wrong)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def _act(self, request: Request, action: str) -> Response:
        folder, form = self._folder(), request.form
        try:
            if action == "start":
                count = form.get("max_reports", "").strip() or str(model.MAX_REPORTS)
                plan = model.new_plan(
                    form.get("name"),
                    form.get("profiler"),
                    form.get("span"),
                    form.get("ranks", "").strip() or None,
                    int(count) if count.isdecimal() else count,  # type: ignore[arg-type]
                    model.parse_duration(form.get("duration", "").strip() or str(model.DURATION)),
                )
                folder.start(plan)
            elif action == "stop":
                folder.stop(form.get("session"))
            else:
                folder.clear(form.get("session"))
        except (ValueError, ProfilingError) as error:
            return self._index(request, 400 if isinstance(error, ValueError) else 409, str(error))
        _follow.look()
        return _redirect(f"./{_destination(request)}")

    def _view(self, request: Request, kind: str, id: str = "", part: str = "") -> Response:
        if not kind:
            return self._index(request)
        folder = self._folder()
        try:
            found = folder.session(id) if kind == "sessions" else folder.report(id)
        except LookupError:
            return self._not_found(request)
        if isinstance(found, model.Session):
            return self._session(request, found)
        if not part:
            try:
                rows, problem = folder.rows(found), None
            except ProfilingError as error:
                rows, problem = (), str(error)
            return self._render(request, "report.html", report=found, rows=rows, problem=problem)
        for ending, path in found.files.items():
            if part == "timeline" and ending != "html":
                break
            headers = {"Content-Type": "text/html; charset=utf-8", "Content-Security-Policy": _SANDBOX}
            if part == "download":
                headers["Content-Type"] = "application/octet-stream"
                headers["Content-Disposition"] = f'attachment; filename="{path.name}"'
            with contextlib.suppress(OSError):
                return Response(200, path.read_bytes(), headers)
        return self._not_found(request)

    def _session(self, request: Request, session: model.Session) -> Response:
        listing = Listing.asked(request.parameters)
        reports, pages = _paged(request, listing.of(session.reports), _REPORTS_PER_PAGE)
        return self._render(
            request,
            "session.html",
            session=session,
            reports=reports,
            pages=pages,
            listing=listing,
            refresh=session.id + listing.query(pages[0]),
        )

    def _index(self, request: Request, status: int = 200, problem: str | None = None) -> Response:
        folder = self._folder()
        ids, pages = _paged(request, folder.session_ids(), _SESSIONS_PER_PAGE)
        running = folder.running()
        # A refused form gets no other session's Stop in the place where its own button was.
        shown = request.form.get("session", "none") if problem else request.parameters.get("shown")
        shown = shown or (running.id if running else "none")
        form = {"profiler": model.default_profiler(), "max_reports": model.MAX_REPORTS}
        return self._render(
            request,
            "index.html",
            status,
            running=next(iter(folder.sessions([running.id])), None) if running else None,
            sessions=folder.sessions(ids),
            pages=pages,
            problem=problem,
            form=form | {"duration": f"{model.DURATION / 60:g}m"} | request.form,
            profilers=model.PROFILERS,
            listing=Listing(),
            replaced=running and shown != running.id,
            refresh=f"{_home(request)}?page={pages[0]}&shown={quote(shown)}",
        )

    def _not_found(self, request: Request) -> Response:
        advice = (
            "There is no such page or report here. A report appears a moment after its span ends. "
            "It may also have been cleared, be in another folder, or have come after its session was full."
        )
        return self._message(request, 404, "Not found", advice)

    def _message(self, request: Request, status: int, title: str, message: str) -> Response:
        return self._render(request, "message.html", status, title=title, message=message)

    def _render(self, request: Request, template: str, status: int = 200, **values: Any) -> Response:
        nonce, key = secrets.token_hex(16), self._access and self._access.form_key
        html = self._templates.get_template(template).render(
            values, home=_home(request), nonce=nonce, key=key
        )
        policy = f"script-src 'nonce-{nonce}'; connect-src 'self'; "
        policy += "form-action 'self'; frame-src 'self'; frame-ancestors 'none'"
        headers = {"Content-Type": "text/html; charset=utf-8", "Content-Security-Policy": _POLICY + policy}
        return Response(status, html.encode(errors="replace"), headers)


class ASGIPage(Page):
    async def __call__(self, scope: Mapping[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            for phase in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{phase}.complete"})
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif scope["type"] == "http":
            _leave_out()
            await answer_asgi(self.respond, scope, receive, send)


class WSGIPage(Page):
    def __call__(self, environ: dict[str, Any], start_response: Any) -> list[bytes]:
        _leave_out()
        return answer_wsgi(self.respond, environ, start_response)


def _leave_out() -> None:
    """Only here is it known that a request is for this page, wherever the page was mounted."""
    if (request := REQUEST.get()) is not None:
        request.is_own_page = True
        if (capture := OWNER.get()) is not None and capture.request is request:
            capture.finish()


def _redirect(location: str) -> Response:
    return Response(303, headers={"Location": location})


def _paged(request: Request, items: Sequence[T], size: int) -> tuple[Sequence[T], tuple[int, int]]:
    """The items of the page that was asked for, its number, and the last page's."""
    asked = request.parameters.get("page", "")[:9]
    last = max(-(-len(items) // size), 1)
    number = min(max(int(asked), 1), last) if asked.isdecimal() else 1
    return items[(number - 1) * size : number * size], (number, last)
