"""A metric for the demo's orders: --metric examples/order_metric.py:right_fields"""


def right_fields(completions: list[str], expected: list[str], **columns: object) -> list[float]:
    """Returns, for each answer, the share of the expected fields that it has right."""
    scores = []
    for answer, order in zip(completions, expected, strict=True):
        given, wanted = fields_of(answer), fields_of(order)
        scores.append(len(given.items() & wanted.items()) / len(wanted))
    return scores


def fields_of(order: str) -> dict[str, str]:
    """Reads `item: kites | count: 3`."""
    parts = (part.partition(":") for part in order.split("|"))
    return {name.strip(): value.strip() for name, _, value in parts}
