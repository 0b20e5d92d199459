"""Takes text through a grammar as the engine would, with a mask before every token."""

from laguna_core.engine.choices import allows
from laguna_core.engine.guide import Grammars, Guide
from laguna_core.text.synthetic import synthetic_codec

CODEC = synthetic_codec(256)
GRAMMARS = Grammars(CODEC)


def guide_for(constraint):
    return Guide(GRAMMARS.compile(constraint).result(), CODEC, reasoning=False)


def tokens_of(text):
    return CODEC.raw(text)[1:]  # without BOS


def follows(guide, text):
    for token in tokens_of(text):
        masks = guide.masks(())
        if not masks or not allows(masks[0], token) or not guide.push(token):
            return False
    return True


def accepts(constraint, text):
    guide = guide_for(constraint)
    followed = follows(guide, text)
    assert guide.error is None
    return followed and guide.satisfied
