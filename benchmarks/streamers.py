"""LitData and WebDataset, which read the records workload from formats of their own."""

import functools
import importlib.util
import itertools

import numpy


def _stack(rows):
    return tuple(map(numpy.array, zip(*rows)))


def _for_ever(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def _write_litdata(records):
    from litdata.streaming import Cache

    cache = Cache(str(records.folder / "litdata"), chunk_bytes="64MB")
    for i in range(len(records)):
        cache[i] = records[i][0].tobytes(), int(records[i][1])
    cache.done()
    cache.merge()


def _litdata(records, workload, shuffle, workers):
    import litdata

    def collate(rows):
        return _stack((numpy.frombuffer(data, "u1"), label) for data, label in rows)

    dataset = litdata.StreamingDataset(str(records.folder / "litdata"), shuffle=shuffle)
    options = {"num_workers": workers * shuffle * workload.n_processes, "collate_fn": collate}
    return _for_ever(
        litdata.StreamingDataLoader(dataset, batch_size=workload.batch_size, **options)
    )


def _write_webdataset(records):
    import webdataset

    with webdataset.ShardWriter(str(records.folder / "%02d.tar"), 6250, verbose=0) as writer:
        for i in range(len(records)):
            writer.write(
                {"__key__": str(i), "x": records[i][0].tobytes(), "cls": int(records[i][1])}
            )


def _webdataset(records, workload, shuffle, workers):
    import webdataset

    shards = sorted(map(str, records.folder.glob("*.tar")))
    dataset = (
        webdataset.WebDataset(shards, shardshuffle=16 * shuffle or False)
        .shuffle(1000 * shuffle)
        .map(lambda row: (numpy.frombuffer(row["x"], "u1"), int(row["cls"])))
        .batched(workload.batch_size, _stack)
    )
    options = {"num_workers": workers * shuffle * workload.n_processes, "collate_fn": tuple}
    return _for_ever(webdataset.WebLoader(dataset, batch_size=None, **options))


def _settings(contender):
    return {
        label: functools.partial(contender, workers=label == "workers")
        for label in ("workers", "inline")
    }


#: For each: its module, its settings, and what writes its format.
_STREAMERS = {
    "LitData": ("litdata", _settings(_litdata), _write_litdata),
    "WebDataset": ("webdataset", _settings(_webdataset), _write_webdataset),
}
STREAMERS = {name: each for name, each in _STREAMERS.items() if importlib.util.find_spec(each[0])}
