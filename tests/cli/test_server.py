"""The server of the commands' pages, with routes of a test's own."""

import httpx

from tests.support.network import on_loopback_only

SERVE = """
    import threading, httpx
    from otel_gpu._cli import server
    from otel_gpu._util.web import Response

    def routes(request):
        return Response(200, f"{request.path} {request.parameters}".encode())
"""


def test_on_loopback_another_host_is_refused(programs):
    process = programs.start(SERVE + "    server.serve(routes, 'it', 0)")
    with httpx.Client(base_url=process.stdout.readline().split()[-1], trust_env=False, timeout=60) as client:
        assert client.get("a/b?c=d").text == "/a/b {'c': 'd'}"
        for host in ("localhost", "LOCALHOST:9", "[::1]:9"):
            assert client.get("", headers={"Host": host}).status_code == 200
        for host in ("other.invalid", "localhost.other.invalid:80", "127.0.0.1@other.invalid", ""):
            assert client.get("", headers={"Host": host}).status_code == 403


def test_off_loopback_the_token_is_needed(programs):
    code = """
    threading.Thread(target=server.serve, args=(routes, "it", 8000, "0.0.0.0"), daemon=True).start()
    input()
    client = httpx.Client(base_url="http://127.0.0.1:8000", follow_redirects=True, timeout=60)
    answers = [client.get(path) for path in ("", "?token=guess")]
    answers.append(client.get("", headers={"Authorization": "Bearer right"}))
    answers += [client.get(path) for path in ("a/b?token=right", "c")]
    print(json.dumps([answer.text if answer.is_success else answer.status_code for answer in answers]))
    """
    command = on_loopback_only(programs.write(SERVE + code))
    process = programs.spawn(command, OTEL_GPU_PROFILE_TOKEN="right")
    assert "right" not in process.stdout.readline() + process.stdout.readline()
    print(file=process.stdin, flush=True)
    assert programs.finish(process).value == [401, 401, "/ {}", "/a/b {}", "/c {}"]
