import pytest
from reading import make_job

from torchtpuemb.jobs.errors import JobError


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ('input { separator: ";\\n" }', "cannot hold a line break"),
        ("label { scale: 2 }", "classes have no scale"),
        ("label { regression: true scale: 0 }", "label: scale must be above 0"),
        ('numeric { columns: "a" limit: -1 }', "limit must be 0 or more"),
        ('numeric { columns: "a" width: 3 centers: [1, 2] }', "need width values"),
        ('embedding { columns: "a" dim: 2 rows: 9 ids: HOUR }', "work out their own rows"),
        ('embedding { columns: "a" dim: 2 rows: 9 weights: LOG }', "weights need bags"),
        ('input { encoding: "klingon" }', "'klingon' is unknown"),
        ('input { encoding: "hex" }', "'hex' is unknown"),
        ("dense_optimizer { solver: 9 }", "dense_optimizer.solver must be one of ADAM, SGD"),
        ("perceptron { layers { size: 1 dropout: nan } }", "perceptron.layers.dropout must be a number"),
        ('label { column: "User" }', "also an input"),
        ('label { classes: "yes" }', "two or more"),
        ('label { aliases { key: "y" value: "yes" } }', "which is no class"),
        ('numeric { columns: "a" scale: 0 }', "scale must be above 0"),
        ('embedding { columns: "user" rows: 5 dim: 2 }', "'user' is declared twice"),
        ('embedding { columns: "a" dim: 2 }', "'a': give the number of rows"),
        ('embedding { columns: "a" rows: 2 }', "'a': give the width"),
        ('embedding { columns: "a" dim: 2 boundaries: 1 }', "go together"),
        ('embedding { columns: "a" dim: 2 ids: BUCKETS boundaries: [2, 1] }', "must increase"),
        ('embedding { columns: "a" rows: 2 dim: 2 combiner: "sum" }', "needs bags"),
        ('embedding { columns: "a" rows: 2 dim: 2 wide: true }', "remove dim"),
        (
            'embedding { columns: "a" rows: 2 dim: 2 shared_table: "t" }'
            'embedding { columns: "b" rows: 3 shared_table: "t" }',
            "'b': table 't' .* remove rows",
        ),
        ("batch_size: 0", "at least 1"),
        ("shards: 3", "does not divide"),
        ("checkpoint_minutes: 0", "above 0"),
        ('embedding { columns: "a" rows: 5 dim: 2 evict: "lru" }', "need ids: KEYED"),
        ("dynamic_rate { points { rate: 1 } }", r"tags \[\], but dynamic_rate has \[0\]"),
        ("table_optimizer { adam {} learning_rate { dynamic {} } } dynamic_rate {}", "needs points"),
        (
            'embedding { columns: "z" rows: 3 dim: 2 storage_dtype: "half" }',
            'must be "bfloat16" or "float16"',
        ),
        ('device: "tpu"', "one of auto, cpu, cuda, xla"),
        ("holdout: 20", "share of the rows"),
    ],
)
def test_a_wrong_job_is_an_error_that_says_what_to_change(extra, message):
    with pytest.raises(JobError, match=message):
        make_job(extra)
