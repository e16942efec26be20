"""What drafts from the text so far gain, for a model with real weights.

    python benchmarks/speculation.py HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize q8_0

Each task is decoded greedily without drafts and with them, in turns, and counts only if both give
the same tokens. Random weights repeat themselves, so they say nothing here.
"""

import argparse
import statistics
import time

from anygpu import llm

CODE = '''def mean_price(orders, currency):
    """The mean price of the orders that were paid in this currency."""
    paid = [order for order in orders if order.status == "paid"]
    prices = [order.price for order in paid if order.currency == currency]
    if not prices:
        raise ValueError(f"no orders were paid in {currency}")
    return sum(prices) / len(prices)
'''
TEXT = (
    "The ferry leaves the harbour at seven each morning, and reaches the island about ninety "
    "minutes later. Passengers who bring a bicycle must buy a seperate ticket at the kiosk. In "
    "winter the crossing is often cancelled because of strong winds, so it is wise to call the "
    "office before you set out. Dogs travel free, but they must stay on the open deck at the back"
    " of the boat."
)
TASKS = {
    "editing code": f"Rename `orders` to `sales` in this code. Give only the code.\n\n{CODE}",
    "editing text": f"Correct the spelling in this text. Give only the text.\n\n{TEXT}",
    "free prose": "Tell a story about a lighthouse keeper who finds a message in a bottle.",
}


def decode(model, task, count, clock):
    """The reply, its tokens, and the seconds from the first of them to the last."""
    reply = model.chat([{"role": "user", "content": task}], count)
    tokens, started = [next(reply).token], clock()
    tokens += (piece.token for piece in reply)
    return reply, tokens, clock() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--device")
    parser.add_argument("--quantize")
    parser.add_argument("--tokens", type=int, default=100)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for one core of a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    model = llm.load(options.model, options.device, 1024, options.quantize, sequences=1)
    model.warm_up()
    for name, task in TASKS.items():
        gains = []
        for _ in range(options.turns):
            model._requests.speculates = False
            _, expected, plain = decode(model, task, options.tokens, clock)
            model._requests.speculates = True
            reply, tokens, drafted = decode(model, task, options.tokens, clock)
            gains += [plain / drafted] if tokens == expected else []
        gain = f"{statistics.median(gains):.2f} times as fast" if gains else "the tokens differ"
        accepted = f"{reply.accepted_tokens} of {reply.drafted_tokens} drafted accepted"
        print(f"{name}: {gain}; {len(tokens)} tokens, {accepted}", flush=True)


if __name__ == "__main__":
    main()
