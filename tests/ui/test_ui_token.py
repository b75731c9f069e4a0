import re
import time

from ui_driver import HETQ, Server


def test_an_explicit_host_serves_only_a_browser_with_the_token(chromium, tmp_path):
    with Server([*HETQ, "ui", "--no-browser", "--host", "127.0.0.1", "--port"], tmp_path) as server:
        while not (link := re.search(r"http://\S+token=\S+", server.log.read_text())):
            assert server.process.poll() is None
            time.sleep(0.1)
        page = chromium.new_context().new_page()
        assert page.goto(server.url).status == 403
        assert page.goto(f"{server.url}/?token=guess").status == 403
        page.goto(link[0])
        page.wait_for_selector("[data-hetq-state]")
        assert "token" not in page.url
        assert page.request.get(server.url, headers={"Origin": "http://other.test"}).status == 403
        page.close()
