"""Prints conversations in which an assistant looks up tides and weather, as JSON Lines."""

import json

PLACES = [
    "Oban",
    "Dover",
    "Brest",
    "Bergen",
    "Cork",
    "Vigo",
    "Hull",
    "Kiel",
    "Cadiz",
    "Leith",
    "Porto",
    "Genoa",
    "Calais",
    "Split",
]
QUESTIONS = {
    "tide": ["When is high water in {}?", "Tide times for {}, please.", "Is the tide in at {}?"],
    "weather": ["Is it raining in {}?", "What's the weather in {}?", "How cold is {} today?"],
}
RESULTS = {
    "tide": ("{}:15", "High water in {place} is at {result}."),
    "weather": ("{} degrees", "It is {result} in {place}."),
}
PARAMETERS = {"type": "object", "properties": {"place": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": PARAMETERS}} for n in QUESTIONS]

for number, place in enumerate(PLACES):
    for name, questions in QUESTIONS.items():
        for offset, question in enumerate(questions):
            call = {"type": "function", "function": {"name": name, "arguments": {"place": place}}}
            result = RESULTS[name][0].format(number + 3 * offset + 1)
            messages = [
                {"role": "user", "content": question.format(place)},
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "content": result},
                {
                    "role": "assistant",
                    "content": RESULTS[name][1].format(place=place, result=result),
                },
            ]
            print(json.dumps({"tools": TOOLS, "messages": messages}))
