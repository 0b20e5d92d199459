"""Turns with calls: their limits, their figures, and what the other commands make of them."""

import json
import re

import pytest
from click.testing import CliRunner

from laguna_cli.chat import turn
from laguna_cli.chat.prompts import render
from laguna_cli.main import main
from tests.chat.project import BUGGY, SECRET, Chat
from tests.support.scripted import Say, call

READ = call("read_file", path="src/calc.py")


def test_each_step_prefills_only_its_result_and_one_line_sums_the_turn(chat, capsys):
    chat.enter("hi", Say("Hello."))
    capsys.readouterr()
    chat.enter("go", Say("Looking.", "Hm.", calls=READ), Say("Done."))
    framing = len("\n<user>go</user>\n" + "\n<tool_response></tool_response>\n") + 4  # two tags open each reply
    stats = chat.session.history[-1]
    assert len(chat.session.history) == 2
    assert stats.prefilled_tokens == framing + len(BUGGY)
    assert stats.tokens_per_pass == (stats.completion_tokens - 2) / stats.passes
    assert re.fullmatch(rf"read_file src/calc.py\n{stats.completion_tokens} tokens · .*\n\n", capsys.readouterr().err)


def test_a_limit_on_calls_hands_control_back(chat, monkeypatch, capsys):
    monkeypatch.setattr(turn, "MAX_CALLS", 2)
    chat.enter("go", Say(calls="".join(call("search", pattern=letter) for letter in "abc")))
    assert re.search("Stopped after 2 calls.*/continue goes on", capsys.readouterr().err, re.DOTALL)
    chat.enter("/continue", Say("Done."))
    assert chat.prompts[-1].count("<tool_response>This call was not run.</tool_response>") == 1
    assert chat.saved.turns[0].reply.text == "Done."


@pytest.mark.parametrize("written", [READ, READ.replace("</arg_value>", "")], ids=["valid", "malformed"])
def test_a_model_that_repeats_itself_is_stopped(chat, capsys, written):
    chat.enter("go", *[Say(calls=written)] * 4)
    assert len(chat.prompts) == 3
    assert "the same call 3 times" in capsys.readouterr().err
    assert ("could not be read" in chat.prompts[-1]) == (written != READ)


def test_the_same_test_after_each_edit_is_no_loop(chat):
    calls = []
    for number in range(3):
        calls += [call("write_file", path="new.py", content=number), call("run_command", command="false")]
    chat.calls(*calls, answers=["y"] * 6)
    assert chat.saved.turns[0].reply.text == "Done."


def test_a_reply_that_was_cut_off_runs_none_of_its_calls(chat):
    chat.enter("/set max_tokens 100")
    chat.enter("go", Say(calls=call("run_command", command="true") * 2))
    assert [each.result for each in chat.saved.turns[0].calls] == ["This call was not run."]


def test_continue_finishes_a_call_that_was_cut_off(chat):
    chat.enter("/set max_tokens 60")
    chat.enter("go", Say(calls=READ))
    chat.enter("/continue", Say(calls=READ[60 - 2 + len("<tool_call>") :]), Say("Done."))
    assert [each.result for each in chat.saved.turns[0].calls] == [BUGGY]


def test_retry_keeps_the_calls_and_runs_none_again(chat, project):
    chat.calls(call("run_command", command="echo x >> count"), answers=["y"])
    chat.enter("/retry", Say("Better."))
    assert chat.prompts[-1] == chat.prompts[-2]
    assert chat.saved.turns[0].reply.text == "Better."
    assert (project / "count").read_text() == "x\n"


def test_a_turn_that_fills_the_context_is_saved_and_can_be_compacted(project, capsys):
    (project / "big.txt").write_text("needle\n" + "x" * 5000)
    chat = Chat(project.parent / "requests.jsonl", max_context=6000)
    chat.enter("go", Say(calls=call("read_file", path="big.txt")))
    assert "/compact summarises" in capsys.readouterr().err
    chat.enter("/compact", *[Say("Gist.")] * 3)
    assert "Result: needle" in chat.prompts[1]
    (result,) = chat.calls(call("edit_file", path="big.txt", old_text="needle", new_text="pin"))
    assert "Read it first" in result  # the summary has taken the file's place


def test_a_call_in_place_of_a_summary_is_not_run(chat):
    chat.calls(READ)
    chat.enter("/compact", Say("Let me look.", calls=call("run_command", command="true")), Say("Gist."))
    assert chat.saved.summaries[0].text == "Gist."
    assert "Tools:" not in chat.prompts[-1]


def test_with_tools_off_the_history_stays_and_a_call_is_only_text(chat):
    chat.calls(READ)
    chat.enter("/tools off")
    chat.enter("more", Say(calls=call("run_command", command="true")))
    assert "Tools:" not in chat.prompts[-1]
    assert BUGGY in chat.prompts[-1]
    assert chat.saved.turns[-1].steps == ()
    assert chat.saved.folder is None


def test_a_model_that_has_no_tools_reads_the_calls_as_text(chat, monkeypatch):
    chat.calls(READ)
    setup = chat.session.setup
    monkeypatch.setattr(setup.codec, "can_call_tools", False)
    prompt = render(setup, chat.saved, chat.session.turns_with("more"))
    chat.enter("/load work")
    assert chat.session.access is None
    assert f"Result of read_file:\n{BUGGY.strip()}" in setup.codec.decode(prompt.token_ids)


def test_a_chat_from_another_folder_opens_without_tools(chat, project, monkeypatch, capsys):
    chat.calls(READ)
    monkeypatch.chdir(project / "src")
    chat.enter("/load work")
    assert chat.session.access is None
    assert "This chat worked in" in capsys.readouterr().err
    monkeypatch.chdir(project)
    chat.enter("/load work")
    assert chat.session.access.root == project


@pytest.mark.parametrize(("target", "is_read"), [("CLAUDE.md", True), (".env", False), ("out.txt", False)])
def test_agents_md_is_read_unless_it_leads_to_a_secret(chat, project, capsys, target, is_read):
    (project / "CLAUDE.md").write_text("Use tabs.")
    (project / "AGENTS.md").symlink_to(target)
    chat.enter("/system Be brief.")
    chat.enter("/tools on")
    chat.enter("hi", Say("Ok."))
    assert ("It has read AGENTS.md." if is_read else "AGENTS.md was not read.") in capsys.readouterr().err
    assert bool(re.search(r"<system>Be brief\..*Use tabs\.</system>", chat.prompts[0], re.DOTALL)) == is_read
    assert SECRET not in chat.prompts[0]


def test_show_search_and_export_have_the_calls(chat):
    def chats(*arguments):
        return CliRunner().invoke(main, ["chats", *arguments], catch_exceptions=False).stdout

    script = Say("Looking.", "Hm.", calls=READ + call("run_command", command="echo gre''en")), Say("Done.")
    chat.enter("go", *script, answers=["y"])
    assert chats("show") == (
        "[1] go\nLooking.\nread_file src/calc.py → 2 lines\nrun_command echo gre''en → [Exit status 0.]\nDone.\n"
    )
    assert chats("search", "echo") == "work [1] call: run_command echo gre''en\n"
    assert chats("search", "green") == "work [1] result: green [Exit status 0.]\n"
    assert all(text in chats("export") for text in ("Hm.", "Looking.", "echo gre''en", BUGGY, "Done."))
    row = json.loads(chats("export", "--format", "messages"))
    codec = chat.session.setup.codec
    prompt = codec.decode(codec.prompt(row["messages"][:-1], tools=row["tools"]).token_ids)
    assert prompt.partition("<user>")[2] == chat.prompts[-1].partition("<user>")[2]
