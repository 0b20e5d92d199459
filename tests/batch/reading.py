"""What a scripted run was asked, and the table that it wrote."""

import csv
import re

from tests.batch.scripted import CODEC


def asked(done):
    prompts = (CODEC.decode(request.prompt.token_ids) for request in done.engine.requests)
    return [re.findall(r"<user>(.*?)</user>\n<assistant><think>$", prompt, re.S)[0] for prompt in prompts]


def table(name="out.csv", **options):
    with open(name, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, **options))


def saying(text):
    return lambda request: [19, *CODEC.encode(text), 24]
