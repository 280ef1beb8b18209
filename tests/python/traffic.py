"""Synthetic traffic. A request is the ids of its blocks."""

import heapq
import itertools
import random

LONGEST = 64  # a conversation ends before it has so many blocks


def loyal(turns):
    return 0.2 if turns == 1 else 0.9


def just_once(turns):
    """What has come back never does again."""
    return turns == 1


def chats(count, goes_on, seed=0, log_gap=4.5):
    """`goes_on` gives the chance that a conversation has another turn after that many."""
    chance, ids, due = random.Random(seed), itertools.count(1), []
    for now in range(count):
        turns, blocks = heapq.heappop(due)[1:] if due and due[0][0] <= now else (0, [0])
        blocks = blocks + [next(ids) for _ in range(chance.randint(1, 2 if turns else 12))]
        yield blocks
        if chance.random() < goes_on(turns + 1) and len(blocks) < LONGEST - 2:
            heapq.heappush(due, (now + chance.lognormvariate(log_gap, 0.6), turns + 1, blocks))


def document(chance, ids, log_length):
    return [next(ids) for _ in range(1 + int(chance.lognormvariate(log_length, 0.8)))]


def by_recency(count, mean_depth, log_length):
    """Nothing beats LRU here."""
    chance, ids, stack = random.Random(1), itertools.count(), []
    for _ in range(count):
        depth = int(chance.expovariate(1 / mean_depth))
        returns = depth < len(stack) and chance.random() < 0.7
        stack.append(stack.pop(-1 - depth) if returns else document(chance, ids, log_length))
        yield stack[-1]


def popular(count, document_count, seed=0):
    """Questions about documents that are chosen by Zipf's law."""
    chance, ids = random.Random(seed), itertools.count()
    documents = [document(chance, ids, 2.5) for _ in range(document_count)]
    weights = [1 / (1 + rank) ** 0.8 for rank in range(document_count)]
    for blocks in chance.choices(documents, weights, k=count):
        yield blocks + [next(ids) for _ in range(chance.randint(0, 2))]


def bursts(count, mean_gap):
    """Long documents among short prompts, each asked about a few times and then never again."""
    chance, ids, asked = random.Random(3), itertools.count(), []
    while len(asked) < count:
        blocks = document(chance, ids, 3.3) if chance.random() < 0.3 else [next(ids)]
        now = chance.random() * count
        for _ in range(chance.randint(1, 14 if len(blocks) > 1 else 3)):
            asked.append((now, blocks))
            now += chance.expovariate(1 / mean_gap)
    return [blocks for _, blocks in sorted(asked)]


def in_turn(*phases):
    """No phase shares a block with another."""
    for index, phase in enumerate(phases):
        for blocks in phase:
            yield [block * len(phases) + index for block in blocks]


KINDS = {
    "loyal chats": lambda: chats(8000, loyal, log_gap=5.5),
    "chats of two turns": lambda: chats(8000, just_once, log_gap=5.5),
    "chats that end by chance": lambda: chats(8000, lambda turns: 0.6),
    "recency, short prompts": lambda: by_recency(12000, 60, 1.5),
    "recency, long gaps": lambda: by_recency(8000, 300, 2.3),
    "recency, long prompts": lambda: by_recency(3000, 100, 3),
    "popular documents": lambda: popular(6000, 3000),
    "short bursts": lambda: bursts(4000, 60),
    "long bursts": lambda: bursts(4000, 400),
    "changing documents": lambda: in_turn(*(popular(1000, 400, seed) for seed in range(6))),
    "changing chats": lambda: in_turn(
        *(chats(2500, (loyal, just_once)[turn % 2], turn, 4 + turn % 3) for turn in range(6))
    ),
    "changing kinds": lambda: in_turn(
        popular(3000, 500), by_recency(3000, 60, 2.5), chats(3000, just_once), bursts(2000, 60)
    ),
}
