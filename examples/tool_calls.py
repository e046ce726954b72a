"""Prints conversations in which an assistant looks up tides and weather, as JSON Lines."""

import json

# So many that the model learns to copy a place from the question, and not a list of them.
PLACES = """
    Oban Dover Brest Bergen Cork Vigo Hull Kiel Cadiz Leith Porto Genoa Calais Split Naples Malmo
    Boston Sydney Tokyo Dublin Venice Miami Lagos Mumbai Seattle Halifax Durban Osaka Lima Perth
    Hamburg Riga Bristol Nantes Athens Dakar Manila Auckland Ostend Odessa Tunis Galway Turku Aden
""".split()  # noqa: SIM905 (a list would take a line for each)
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
        call = {"type": "function", "function": {"name": name, "arguments": {"place": place}}}
        result = RESULTS[name][0].format(number % 23 + 1)
        messages = [
            {"role": "user", "content": questions[number % len(questions)].format(place)},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": result},
            {"role": "assistant", "content": RESULTS[name][1].format(place=place, result=result)},
        ]
        print(json.dumps({"tools": TOOLS, "messages": messages}))
