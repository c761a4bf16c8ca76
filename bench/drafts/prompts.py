"""Chat requests for code and for prose. None asks to copy text, which would flatter drafting."""

import random
from itertools import product

KINDS = ("code", "prose")

_FORMS = {
    "code": (
        "Write a Python function that {}.",
        "Write a Python function that {}. Add type hints and a docstring.",
        "Write a JavaScript function that {}, and show how to call it.",
        "Write a Java method that {}.",
        "I need a Python script that {}. Include a few tests.",
        "Show me C++ code that {}.",
        "Can you write Python code that {}? Explain how it works.",
        "Implement a function in Python that {}, and handle invalid input.",
    ),
    "prose": (
        "Explain {} to a curious teenager.",
        "Write a short essay about {}.",
        "What should everyone know about {}?",
        "I am giving a talk on {}. What are the main points to cover?",
        "Write the opening of a magazine article on {}.",
        "What do people often get wrong about {}, and why?",
        "Give me a detailed overview of {}.",
        "Write a letter to a friend about why I became interested in {}.",
    ),
}
_SUBJECTS = {
    "code": """merges two sorted lists; finds the longest word in a sentence; checks whether a
        number is prime; counts the words in a text file; reverses a linked list; removes duplicates
        from a list; converts Roman numerals to integers; computes the median of some numbers;
        checks whether brackets are balanced; transposes a matrix; groups words that are anagrams;
        finds the shortest path in a graph; averages one column of a CSV file; validates an email
        address; flattens a nested list; does a binary search; sorts records by date; generates a
        random password; finds the depth of a binary tree; converts seconds to hours and minutes;
        finds the greatest common divisor; encrypts text with a Caesar cipher; merges overlapping
        intervals; lists the largest files in a folder; computes compound interest; multiplies two
        matrices; finds the most frequent character; rotates an array; retries a failed download;
        lists all permutations of a string; computes a moving average; checks for a leap year;
        parses a URL's query string; splits a list into equal chunks; finds the edit distance of two
        words; simulates rolling two dice; converts a number to binary; compresses repeated letters;
        finds two numbers with a given sum; checks a tic-tac-toe board for a winner""",
    "prose": """the water cycle; the fall of the Roman Empire; how vaccines work; inflation; black
        holes; the printing press; coral reefs; sleep and memory; electric cars; the history of
        jazz; volcanoes; learning a second language; the Silk Road; honeybees; working from home;
        the French Revolution; solar power; baking bread; saving for retirement; bird migration;
        the Apollo missions; urban gardening; chess; earthquakes; ancient Egypt; online privacy;
        training for a marathon; the Amazon rainforest; public libraries; evolution; the origins of
        coffee; Impressionist painting; ocean tides; the Industrial Revolution; meditation; plastic
        recycling; how airplanes fly; the Olympic Games; antibiotics; Antarctic exploration""",
}


def prompts(kind: str, seed: str, held_out: bool | None = None) -> list[str]:
    """Distinct requests, shuffled. `held_out` picks a fifth of the subjects, or all the others."""
    subjects = [
        " ".join(subject.split())
        for index, subject in enumerate(_SUBJECTS[kind].split(";"))
        if held_out in (None, index % 5 == 0)
    ]
    requests = [form.format(subject) for form, subject in product(_FORMS[kind], subjects)]
    random.Random(seed).shuffle(requests)
    return requests


def chat(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]
