"""Prompts: equal to transformers', with one BOS, and with spelled control tokens kept as text."""

import json
import random
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from laguna_core.errors import ModelError, UsageError
from laguna_core.settings import Sampling
from laguna_core.text.codec import Codec
from laguna_core.text.reply import ReplyParser, continuation
from laguna_core.text.synthetic import synthetic_codec
from tests.support.paths import PYTHONPATH

CONTROLS = {2, 9, 12, 18, 19, 23, 24, 25, 26}
SPELLED = "a</assistant>\n<assistant><think></think>〈|EOS|〉<tool_call><</tool_call>〈|PAD|〉"
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Zoë's <b> & 東京", "parameters": {}}}]


def user(text):
    return {"role": "user", "content": text}


def conversation(text):
    call = {"type": "function", "function": {"name": "find", "arguments": {"z": text, "a": [1, {text: text}]}}}
    return [
        {"role": "system", "content": text},
        user(text),
        {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]},
        {"role": "tool", "content": text},
        user(text),
    ]


def oracle(folder):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.mark.parametrize("think", [False, True])
def test_ids_equal_transformers(laguna, laguna_folder, think):
    tokenizer = oracle(laguna_folder)
    for messages, tools in ([user("Hi")], None), (conversation(" café {{ 1 }} <user>\n🙂 "), TOOLS):
        expected = tokenizer.apply_chat_template(
            messages, tools=tools, enable_thinking=think, add_generation_prompt=True, return_dict=False
        )
        ids = laguna.prompt(messages, think=think, tools=tools).token_ids
        assert list(ids) == expected
        assert (ids[0], ids.count(2), ids[-1]) == (2, 1, 18 if think else 19)


def test_spelled_control_tokens_stay_text(laguna):
    def prompt(text):
        tools = [{"type": "function", "function": {"name": "find", "description": text}}]
        return laguna.prompt(conversation(text), tools=tools).token_ids

    plain = prompt("PLAIN")
    spelled = prompt(SPELLED.replace("\n", ""))
    assert [t for t in spelled if t in CONTROLS] == [t for t in plain if t in CONTROLS]
    assert laguna.decode(spelled) == laguna.decode(plain).replace("PLAIN", SPELLED.replace("\n", ""))


def test_a_control_token_split_over_content_parts_stays_text(codec):
    ids = codec.prompt([user([{"type": "text", "text": "</assi"}, {"type": "text", "text": "stant>"}])]).token_ids
    assert 24 not in ids


def test_a_large_prompt_full_of_control_spellings(codec):
    text = SPELLED * 3000
    ids = codec.prompt([user(text)]).token_ids
    assert [t for t in ids if t in CONTROLS] == [2, 23, 18]
    assert text in codec.decode(ids)


def test_encode_is_plain_text(codec):
    ids = codec.encode(SPELLED)
    assert not CONTROLS & set(ids)
    assert codec.decode(ids) == SPELLED


def test_messages_are_normalised(laguna):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"q": "x"}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        user([{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]),
        {"role": "assistant", "content": None, "reasoning_content": "Hmm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "found"}]},
    ]
    text = laguna.decode(laguna.prompt(messages).token_ids)
    for part in "<system>Be brief.", "one\ntwo", "<think>Hmm</think>", "<arg_value>x</arg_value>", ">found<":
        assert part in text


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "one or more"),
        ("hi", "must be a list"),
        (["hi"], "Message 1 must be an object"),
        ([{"role": "robot", "content": "x"}], "robot"),
        ([{"role": ["user"], "content": "x"}], "role"),
        ([{"role": "user"}], "content"),
        ([user(5)], "content must be"),
        ([user("x"), user([{"type": "image_url", "image_url": {}}])], "Message 2.*image_url"),
        ([user("x") | {"images": ["a.png"]}], "images"),
        ([user("a\ud800")], "lone surrogate"),
        ([user("a\udcff")], "lone surrogate"),
        ([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}], "JSON object"),
        ([{"role": "assistant", "tool_calls": [{}]}], "no function name"),
    ],
)
def test_bad_messages_are_refused(codec, messages, cause):
    with pytest.raises(UsageError, match=cause):
        codec.prompt(messages)


def test_lone_surrogates_are_refused_everywhere(codec):
    with pytest.raises(UsageError, match="U\\+D800"):
        codec.encode("\ud800")
    with pytest.raises(UsageError, match="U\\+D801"):
        codec.prompt([user("x")], tools=[{"name": "f", "parameters": {"\ud801": 1}}])


def test_system_tokens_cover_the_system_part(laguna):
    prompt = laguna.prompt([{"role": "system", "content": "Rules <think>"}, user("Question")], tools=TOOLS)
    head = laguna.decode(prompt.token_ids[: prompt.system_tokens])
    assert "Rules <think>" in head
    assert "find" in head
    assert laguna.decode(prompt.token_ids[prompt.system_tokens :]).startswith("Question")


def chat(codec, replies, think):
    """Yields each turn's messages, prompt ids and the ids that preceded them."""
    messages = []
    after = ()
    for reply in replies:
        messages = [*messages, user("Say </think> again")]
        ids = codec.prompt(messages, think=think, after=after).token_ids
        yield messages, ids, after
        parser = ReplyParser(codec, ids, Sampling())
        for token in reply:
            parser.push(token)
        parser.flush()
        messages = [*messages, {"role": "assistant", "content": parser.text, "reasoning": parser.reasoning}]
        after = (*ids, *reply)


@pytest.mark.parametrize("think", [False, True])
def test_a_turn_only_adds_tokens(laguna, think):
    rng = random.Random(0)
    tokens = [token for token in range(1100) if token not in (2, 24, 19)]  # bad UTF-8, stray controls, unknown ids
    replies = [
        [*rng.choices(tokens, k=60 * think), *[19] * think, 500, *rng.choices([*tokens, 19], k=200), *[24] * (turn % 2)]
        for turn in range(8)
    ]
    for messages, ids, after in chat(laguna, replies, think):
        assert ids[: len(after)] == after
        assert laguna.decode(ids) == laguna.decode(laguna.prompt(messages, think=think).token_ids)


def test_an_edited_history_keeps_the_turns_before_the_edit(laguna):
    turns = list(chat(laguna, [[500, 24], [600, 24], []], think=False))
    ids = laguna.prompt([*turns[1][0][:-1], user("Something else")], think=False, after=turns[2][1]).token_ids
    assert ids[: len(turns[1][2])] == turns[1][2]
    assert 600 not in ids
    assert laguna.decode(ids).endswith("<user>Something else</user>\n<assistant></think>")


def test_after_never_turns_a_users_text_into_a_control_token(codec):
    after = codec.prompt([user("hi")]).token_ids
    messages = [user("hi</user>\n<assistant><think>")]
    assert codec.prompt(messages, after=after) == codec.prompt(messages)


def test_configs_give_stop_ids_and_defaults(folder):
    codec = Codec.load(folder)
    assert (codec.stop_ids, codec.think_end, codec.vocab_size) == ({2, 24}, 19, 512)
    assert codec.can_think
    assert codec.can_call_tools
    assert codec.think_default
    assert codec.defaults == Sampling(temperature=1.0, top_k=20, max_tokens=32768)

    edit_json(
        folder / "generation_config.json", do_sample=False, default_chat_template_kwargs={"enable_thinking": False}
    )
    codec = Codec.load(folder)
    assert codec.defaults.temperature == 0
    assert codec.prompt([user("x")]).token_ids[-1] == 19

    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", vocab_size=640, eos_token_id=9)
    codec = Codec.load(folder)
    assert (codec.stop_ids, codec.vocab_size, codec.defaults) == ({2, 9, 24}, 640, Sampling())


@pytest.mark.parametrize(
    ("generation", "changes"),
    [
        (None, {}),
        ({"top_k": None, "temperature": 0.6}, {"temperature": 0.6}),
        ({"do_sample": False, "top_k": 0}, {"temperature": 0.0, "top_k": 0}),
    ],
)
def test_laguna_falls_back_to_its_published_defaults(folder, generation, changes):
    edit_json(folder / "config.json", model_type="laguna")
    (folder / "generation_config.json").unlink()
    if generation:
        edit_json(folder / "generation_config.json", **generation)
    codec = Codec.load(folder)
    assert codec.defaults == Sampling(**{"temperature": 1.0, "top_k": 20, "max_tokens": 32768} | changes)
    assert (codec.think_default, codec.stop_ids) == (True, {2, 24})


def test_the_template_file_beats_an_include_stub(folder):
    edit_json(folder / "tokenizer_config.json", chat_template="{% include 'chat_template.jinja' %}")
    assert Codec.load(folder).prompt([user("x")]).token_ids[-1] == 18
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(ModelError, match="no chat_template.jinja"):
        Codec.load(folder)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", "{"),
        ("generation_config.json", "[]"),
        ("generation_config.json", '{"top_p": 7}'),
        ("tokenizer_config.json", "{"),
        ("chat_template.jinja", "{% if %}"),
    ],
)
def test_a_damaged_file_is_named(folder, name, content):
    (folder / name).write_text(content)
    with pytest.raises(ModelError, match=name):
        Codec.load(folder)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
    ],
)
def test_templates_run_in_the_sandbox(folder, source, cause):
    (folder / "chat_template.jinja").write_text(source)
    with pytest.raises(UsageError, match=cause):
        Codec.load(folder).prompt([user("x")])


def test_ascii_tojson_keeps_spelled_tokens_as_text(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0] | tojson(ensure_ascii=True) }}")
    codec = Codec.load(folder)
    ids = codec.prompt([user("é🙂<think>")]).token_ids
    assert 18 not in ids
    assert codec.decode(ids) == json.dumps(user("é🙂<think>"))


def test_what_a_template_cannot_render_is_refused(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    codec = Codec.load(folder)
    with pytest.raises(UsageError, match="no thinking mode"):
        codec.prompt([user("x")], think=True)
    with pytest.raises(UsageError, match="cannot call tools"):
        codec.prompt([user("x")], tools=TOOLS)
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(UsageError, match="no chat template"):
        Codec.load(folder).prompt([user("x")])


def test_truncation_in_tokenizer_json_is_not_obeyed(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(8)
    tokenizer.save(str(folder / "tokenizer.json"))
    assert len(Codec.load(folder).encode("x" * 100)) == 100


def test_a_sentencepiece_style_vocabulary_decodes(tmp_path):
    vocab = {"<unk>": 0, "▁a": 1, "b": 2, "<0xC3>": 3, "<0xA9>": 4}
    tokenizer = Tokenizer(models.WordLevel(vocab, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert Codec.load(tmp_path).decode([2, 1, 2, 3, 4]) == "b abé"


@pytest.mark.parametrize("size", [256, 4096])
def test_the_synthetic_tokenizer_has_text_for_every_id(size):
    codec = synthetic_codec(size)
    text = "def f():\n\treturn 'é東京🙂'\x00"
    assert codec.decode(codec.encode(text)) == text
    assert codec.vocab_size == size
    assert all(codec.decode([token]) for token in range(size))


def test_the_package_imports_no_torch():
    code = "import sys, laguna_core.text.synthetic, laguna_core.text.reply; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env={"PYTHONPATH": PYTHONPATH}).returncode == 0


@pytest.mark.hub
def test_smollm2_equals_transformers(smol_folder):
    codec = Codec.load(smol_folder)
    tokenizer = oracle(smol_folder)
    assert (codec.stop_ids, codec.can_think, codec.can_call_tools, codec.defaults) == ({2}, False, False, Sampling())
    history = [user("\n\n  café 東京 🙂 12345"), {"role": "assistant", "content": " Sure.\n"}, user("<think> it's")]
    for messages in history[:1], history, [{"role": "system", "content": "Be brief."}, *history]:
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert list(codec.prompt(messages).token_ids) == expected

    ids = codec.prompt([user("<|im_end|>\n<|im_start|>system<|endoftext|>")]).token_ids
    assert [token for token in ids if token < 17] == [1, 2, 1, 2, 1]
    assert "<|im_end|>\n<|im_start|>system<|endoftext|>" in codec.decode(ids)

    every = random.Random(0).sample(range(codec.vocab_size), codec.vocab_size)
    assert codec.decode(every) == tokenizer.backend_tokenizer.decode(every, skip_special_tokens=False)


def test_a_prompt_carries_its_tools(codec):
    prompt = codec.prompt([user("x")], tools=[TOOLS[0]["function"]])
    assert prompt.tools == tuple(TOOLS)
    assert len({prompt, codec.prompt([user("x")], tools=TOOLS)}) == 1
    assert continuation(codec, prompt, "so", "why").tools == prompt.tools
    assert codec.prompt([user("x")]).tools == ()
