"""Detecting the instruction set and the caches of a CPU."""

import pytest

from stagedflow._cost import host

AVX2 = "+avx2,+fma,+f16c"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl"


def test_only_data_caches_are_read(tmp_path):
    for index, row in enumerate(["1 Data 48K", "1 Instruction 64K", "2 Unified 1024K", "3 Unified 0K", "4 Unified 9K"]):
        (tmp_path / f"index{index}").mkdir()
        for name, text in zip(["level", "type", "size"], row.split(), strict=True):
            (tmp_path / f"index{index}" / name).write_text(text + "\n")
    assert host.read_cache_sizes(tmp_path) == {"l1_bytes": 48 << 10, "l2_bytes": 1 << 20}
    assert host.read_cache_sizes(tmp_path / "missing") == {}


@pytest.mark.parametrize(
    ("triple", "features", "expected"),
    [
        ("x86_64-unknown-linux-gnu", AVX512, (64, 32, True)),
        ("x86_64-unknown-linux-gnu", AVX2 + ",-avx512f", (32, 16, True)),
        ("x86_64-unknown-linux-gnu", "+sse2,-avx2", (16, 16, False)),
        ("x86_64-pc-windows-msvc", AVX2, (32, 16, False)),
        ("arm64-apple-darwin", "", (16, 32, True)),
        ("riscv64-unknown-linux-gnu", "", (16, 16, False)),
    ],
)
def test_vector_unit_follows_from_features(triple, features, expected):
    processor = host.Processor(triple, "generic", features)
    assert (processor.vector_bytes, processor.vector_register_count, processor.supports_kernels) == expected


def test_detected_host_is_plausible():
    detected = host.get_host()
    assert detected.core_count >= 1 and detected.processor.vector_bytes < detected.l1_bytes <= detected.l2_bytes
