"""Tests of the CUDA graph buckets, and of the array that holds a step's inputs."""

from hypothesis import given
from hypothesis import strategies as st

from targets.models.backends.packing import Bucket, Tile, graph_buckets, pack
from targets.scheduling.work import Job, Row


def test_a_small_step_is_packed_into_the_expected_layout():
    prompt = Job(0, "", 0, [11, 12, 13], 1, block_table=[7, 2, 5])
    decoding = Job(1, "", 0, [21, 22, 23, 24], 1, block_table=[4, 0])
    rows = [Row(prompt, 0, 3, 5), Row(None, 0, 0, 1), Row(decoding, 3, 1, 1)]
    bucket = Bucket(rows=4, tokens=9, decode_tiles=2, prompt_tiles=3)
    packed = pack(rows, bucket, tile_tokens=4, block_size=2, scratch_block=50)
    found = {name: packed[section].tolist() for name, section in bucket.sections()._asdict().items()}
    unused = Tile(0, 0, 0, 0, 0)
    assert found == {
        "token_ids": [11, 12, 13, 0, 0, 0, 24, 0, 0],
        "positions": [0, 1, 2, 3, 4, 0, 3, 0, 0],
        "slot_mapping": [14, 15, 4, 100, 100, 100, 1, 100, 100],
        "last_tokens": [2, 5, 6, 0],
        "decode_tiles": [*Tile(first_token=6, tokens=1, first_position=3, keys=4, table_start=3), *unused],
        "prompt_tiles": [*Tile(0, 4, 0, keys=3, table_start=0), *Tile(4, 1, 4, keys=3, table_start=0), *unused],
        "block_tables": [7, 2, 5, 4, 0],
    }


@given(
    widths=st.lists(st.one_of(st.just(1), st.integers(2, 5), st.integers(2, 700)), min_size=1, max_size=100),
    spare_rows=st.integers(0, 600),
    tile_tokens=st.sampled_from([1, 2, 18, 32, 128]),
)
def test_every_step_of_up_to_2048_tokens_has_a_graph_that_at_most_doubles_it(widths, spare_rows, tile_tokens):
    needed = Bucket.needed_for([Row(None, 0, width, width) for width in widths], tile_tokens)
    buckets = graph_buckets(len(widths) + spare_rows, 8192, tile_tokens)
    bucket = next((each for each in buckets if each.holds(needed)), None)
    assert (bucket is not None) == (sum(widths) <= 2048)
    if bucket:
        assert bucket.tokens <= max(2 * sum(widths), 16)
        assert (bucket.prompt_tiles == 0) == (max(widths) == 1)
        assert all(section.start % 4 == 0 for section in bucket.sections())


def test_decode_graphs_stop_at_the_largest_batch_of_the_mode():
    assert [each.rows for each in graph_buckets(20, 8192, 32) if not each.prompt_tiles] == [1, 2, 4, 8, 16, 20]
