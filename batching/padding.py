"""Between padded rectangles of ids, as transformers has them, and plain lists."""

from neuron_mixtral.errors import RequestError


def unpad(ids: list[list[int]], mask: list[list[int]]) -> list[list[int]]:
    """Each row's real tokens. Only the mask says what is padding, never a token's value."""
    prompts = []
    for index, (row, flags) in enumerate(zip(ids, mask, strict=True)):
        if not set(flags) <= {0, 1}:
            raise RequestError(f"attention_mask must hold only 0 and 1, but row {index} does not")
        prompts.append([token for token, real in zip(row, flags, strict=True) if real])
    return prompts


def extend(ids: list[list[int]], answers: list[list[int]], pad_id: int) -> list[list[int]]:
    """Each row as it was given, then its answer, then padding up to the longest answer."""
    longest = max(map(len, answers))
    return [
        row + answer + [pad_id] * (longest - len(answer))
        for row, answer in zip(ids, answers, strict=True)
    ]
