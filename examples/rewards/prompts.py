"""Write train.jsonl and val.jsonl, which share no word. The lists are model-written. Usage: python prompts.py"""

import json
import random
from pathlib import Path

WORDS = """apple bridge candle cloud coffee desert engine feather forest garden guitar hammer honey island jacket
kitchen ladder lemon letter market mirror monkey mountain needle ocean orange pencil piano pillow planet pocket rabbit
river rocket shadow silver spider summer table ticket tiger tower train umbrella village window winter wolf"""
TOPICS = """friendship, music, school, travel, the weather, cooking, sport, history, science, a holiday, work, a city, \
the night, family, money, art"""
HELD_OUT_WORDS = 8
HELD_OUT_PROMPTS = 64


def rows(words: list[str]) -> list[dict[str, object]]:
    found: list[dict[str, object]] = []
    for word in words:
        for topic in TOPICS.split(", "):
            question = f'Write one short sentence about {topic}. Use the word "{word}".'
            found.append({"prompt": [{"role": "user", "content": question}], "word": word})
    random.Random(0).shuffle(found)
    return found


if __name__ == "__main__":
    words = WORDS.split()
    random.Random(0).shuffle(words)
    parts = {"train.jsonl": rows(words[HELD_OUT_WORDS:]), "val.jsonl": rows(words[:HELD_OUT_WORDS])[:HELD_OUT_PROMPTS]}
    for name, part in parts.items():
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in part), encoding="utf-8")
        print(f"{name}: {len(part):,} rows")
