"""A few invented pairs with the traits that matter: a shared instruction, near-copies, empty answers, rare Codes."""

import json

from pvminer_fast.annotations.example import Example

INSTRUCTION = "Label the message that the patient sent to the provider. Give each Code, Sub-code and Span.\n\n"
TWO_INSTRUCTIONS = [INSTRUCTION, "Label the note that a nurse wrote at the bedside, and quote its words exactly.\n\n"]
HELLO = ("PartnershipPatient", "salutation", "Hello")
COST = ("SDOH", "EconomicStability", "cannot pay")
THANKS = ("PartnershipPatient", "Appreciation/Gratitude", "Thank you")
MESSAGES = [
    ("Hello doctor, I cannot pay for the new pills", [HELLO, COST], [[HELLO], [HELLO, ("SDOH", "None", "cannot pay")]]),
    ("Hello doctor. Thank you", [HELLO, THANKS], [[THANKS], [HELLO, THANKS, COST], []]),
    ("ok", [], [[("SDOH", "None", "ok")]]),
    ('Thank you for the "new" pills 💊', [THANKS], [[("PartnershipPatient", "signoff", '"new" pills 💊')]]),
    ("Hello", [HELLO], [[], [("PartnershipPatient", "signoff", "Hello")]]),
]


def answer(triples):
    results = [dict(zip(("Code", "Sub-code", "Span"), triple, strict=True)) for triple in triples]
    return json.dumps({"results": results}, ensure_ascii=False)


def examples(instruction=INSTRUCTION):
    return [
        Example(f"m{index}", ({"role": "user", "content": instruction + text},), answer(gold), tuple(map(answer, bad)))
        for index, (text, gold, bad) in enumerate(MESSAGES)
    ]


def write_pairs(path, source=None):
    rows = [
        {"id": example.id, "prompt": example.prompt[0]["content"], "chosen": example.chosen, "rejected": rejected}
        for example in source or examples()
        for rejected in example.rejected
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
