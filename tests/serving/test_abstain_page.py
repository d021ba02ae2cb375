"""The commands and the code that open docs/confidence.md, run as they are printed."""

import json
import re
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median

import pytest

from reflectune.inference.engine.sampler import Sampler
from reflectune.inference.engine.teacher_forcing import answer_logprobs
from reflectune.inference.generation import Request
from tests.runs import cli
from tests.serving.conftest import letters_model

PAGE = Path(__file__).parents[2] / "docs" / "confidence.md"


@pytest.mark.slow
def test_three_commands_turn_a_log_into_an_endpoint_that_abstains(base, tmp_path, monkeypatch):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text().partition("## Rate a log")[0], re.DOTALL))
    example, lm = json.loads(blocks["json"]), letters_model()
    system, user, assistant = example["messages"]
    chats = [[system, user | {"content": f"{number * 7919 % 1000} or {number}?"}] for number in range(280)]
    answers = [one.text for (one,) in Sampler(lm).generate([Request(chat, [None], 256) for chat in chats])]
    # The likelier half of the answers count as right, so that there is something to find.
    likelihoods = [fmean(one) for one in answer_logprobs(lm, chats, answers)]
    correct = [one > median(likelihoods) for one in likelihoods]
    rows = [
        example | {"id": number, "messages": [*chat, assistant | {"content": answer}], "correct": right}
        for number, (chat, answer, right) in enumerate(zip(chats, answers, correct, strict=True))
    ]
    (tmp_path / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:240]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("REFLECTUNE_API_KEY", raising=False)

    rate, calibrate, serve = (shlex.split(line.replace("$MODEL", base)) for line in blocks["sh"].splitlines())
    assert cli(*rate[1:]) is None
    assert cli(*calibrate[1:]) is None
    with subprocess.Popen([sys.executable, "-m", *serve, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if line.startswith(("Serving", "error", "warning")))
            url = re.fullmatch(r"Serving .* at (http://127\.0\.0\.1:\d+/v1)\n", line)
            assert url, line
            bot = {}
            exec(blocks["python"].replace("http://127.0.0.1:8000/v1", url[1]), bot)
            with bot["client"], ThreadPoolExecutor(32) as pool:
                said = list(pool.map(bot["answer"], [chat[-1]["content"] for chat in chats[240:]]))
        finally:
            server.send_signal(signal.SIGINT)
        assert server.wait(120) == 0

    answered = [number for number, text in enumerate(said, 240) if text != "I don't know."]
    assert [said[number - 240] for number in answered] == [answers[number] for number in answered]
    assert 10 <= len(answered) < 30
    assert fmean(correct[240:]) < 0.7 < 0.85 <= fmean(correct[number] for number in answered)
