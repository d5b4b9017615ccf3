"""Two idioms in inductor's C++ that are slow on x86, and what to put in their place.

Each replacement computes the same values, so code in which none is found is only slower.
"""

from __future__ import annotations

import re

# On AVX2, ATen loads integers and 16-bit floats with a count through a buffer on the stack, and the
# processor then waits for that store. That makes a loop over bytes eight times slower.
_SLOW_LOAD = re.compile(r"at::vec::Vectorized<(u?int\d+_t|at::BFloat16|at::Half)>::loadu\((?=.*,)")
# The lanes past the count are unused. They hold copies if the kernel may divide by them.
_DIVISION = re.compile(r"[/%] tmp|(div|mod|remainder)\w*[<(][^;]*tmp")
_LOAD = """
template <typename T>
inline at::vec::Vectorized<T> load_lanes(const void* p, int64_t count) {
#ifdef CPU_CAPABILITY_AVX2
    const size_t size = count * sizeof(T);
    if (size < 8 && !DIVIDES) {
        int64_t bytes = 0;
        std::memcpy(&bytes, p, size);
        return _mm256_castsi128_si256(_mm_cvtsi64_si128(bytes));
    }
    switch (size) {
        case 8: {
            __m128i half = _mm_loadl_epi64((const __m128i*)p);
            return DIVIDES ? _mm256_broadcastq_epi64(half) : _mm256_castsi128_si256(half);
        }
        case 16: return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)p));
        case 32: return _mm256_loadu_si256((const __m256i*)p);
    }
#endif
    return at::vec::Vectorized<T>::loadu(p, count);
}
"""

# Inductor reads a table one element at a time, although one of 16 floats fits in registers.
TABLE_SIZE = 16
_GATHER = re.compile(
    r"\[&\]\s*\{\s*__at_align__ std::array<float, \d+> tmpbuf;\s*#pragma.*\s*for .*\s*\{\s*"
    r"tmpbuf\[\w+\] = (?P<table>\w+)\[static_cast<int64_t>\((?P<lanes>tmp\d+)\[\w+\]\)\];\s*\}\s*"
    r"return .*\s*\}\s*\(\)"
)
# The steps from those lanes back to the table's size and to the index, each a variable's value.
_WRAPPED_INDEX = (
    ("lanes", r"\[&\]\s*\{\s*__at_align__ .*\s*(?P<wrapped>tmp\d+)\.store\("),
    ("wrapped", r"decltype\(\w+\)::blendv\((?P<wide>tmp\d+), (?P<sum>tmp\d+),"),
    ("sum", r"tmp\d+ \+ (?P<sizes>tmp\d+);"),
    ("sizes", r"at::vec::VectorizedN<int64_t,\d>\((?P<converted>tmp\d+)\);"),
    ("converted", r"c10::convert<int64_t>\((?P<size>tmp\d+)\);"),
    ("size", rf"{TABLE_SIZE}L;"),
    ("wide", r"at::vec::convert<int64_t,\d,int32_t,\d>\((?P<index>tmp\d+)\);"),
)
_LOOK_UP = """
inline at::vec::Vectorized<float> look_up(const float* table, at::vec::Vectorized<int32_t> i) {
#ifdef CPU_CAPABILITY_AVX512
    return _mm512_permutexvar_ps(i, _mm512_loadu_ps(table));
#elif defined(CPU_CAPABILITY_AVX2)
    auto low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), i);
    auto high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), i);
    return _mm256_blendv_ps(low, high, _mm256_castsi256_ps(_mm256_slli_epi32(i, 28)));
#else
    int32_t lanes[i.size()];
    float values[i.size()];
    i.store(lanes);
    for (int k = 0; k < i.size(); k++) values[k] = table[lanes[k] & 15];
    return at::vec::Vectorized<float>::loadu(values);
#endif
}
template <int N>
inline auto look_up(const float* table, const at::vec::VectorizedN<int32_t, N>& i) {
    at::vec::VectorizedN<float, N> out;
    for (int k = 0; k < N; k++) out[k] = look_up(table, i[k]);
    return out;
}
"""


def improved(kernel: str) -> str:
    """The source of one kernel, with both replaced."""
    kernel = _GATHER.sub(_in_registers, _SLOW_LOAD.sub(r"load_lanes<\1>(", kernel))
    load = _LOAD.replace("DIVIDES", "true" if _DIVISION.search(kernel) else "false")
    used = load * ("load_lanes<" in kernel) + _LOOK_UP * ("look_up(" in kernel)
    return kernel.replace('extern "C"', used + 'extern "C"', 1)


def _in_registers(gather: re.Match[str]) -> str:
    before, names = gather.string[: gather.start()], gather.groupdict()
    for name, value in _WRAPPED_INDEX:
        found = re.match(value, before.rpartition(f"auto {names[name]} =")[2].lstrip())
        if found is None:
            return gather[0]
        names |= found.groupdict()
    return f"look_up({names['table']}, {names['index']})"
