import json


def write_requests(folder, count, tokens=20):
    lines = (
        {
            "id": n,
            "prompt": f"Say {n}.",
            "seed": n,
            "max_tokens": 1 + n % tokens,
            "ignore_eos": True,
        }
        for n in range(count)
    )
    (folder / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder / "in.jsonl"


def read_results(*paths):
    """Returns the results sorted by id, with any duplicates."""
    lines = [line for path in paths for line in path.read_bytes().splitlines()]
    return sorted(map(json.loads, lines), key=lambda result: result["id"])


def count_results(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0
