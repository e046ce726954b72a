"""Prints pairs of answers about made-up distances, as JSON Lines. The metric one is chosen."""

import json

PLACES = ["harbour", "station", "castle", "airport", "lighthouse"]
QUESTIONS = ["How far is the {}?", "Is the {} far?", "Can I walk to the {}?", "Where is the {}?"]


def turn(role, content):
    return [{"role": role, "content": content}]


for number, (place, question) in enumerate((p, q) for p in PLACES for q in QUESTIONS):
    miles = 1 + number % 5
    pair = {
        "prompt": turn("user", question.format(place)),
        "chosen": turn("assistant", f"It is {miles * 1.6:.1f} kilometres away."),
        "rejected": turn("assistant", f"It is {miles:.1f} miles away."),
    }
    print(json.dumps(pair))
