/* Casts that check every value. The common pairs have a loop of their own; the rest widen a block
   to int64 or double and narrow it again. */
#include <math.h>

#include "kernels.h"

enum { BLOCK = 256 };

/* Unaligned access, which compilers turn into plain loads and stores. */
#define ACCESSORS(T)                                                                               \
    INLINE T get_##T(const char *p, ptrdiff_t i) {                                                 \
        T value;                                                                                   \
        memcpy(&value, p + i * sizeof value, sizeof value);                                        \
        return value;                                                                              \
    }                                                                                              \
    INLINE void put_##T(char *p, ptrdiff_t i, T value) {                                           \
        memcpy(p + i * sizeof value, &value, sizeof value);                                        \
    }
#define INTEGERS(X)                                                                                \
    X(U8, uint8_t) X(I8, int8_t) X(U16, uint16_t) X(I16, int16_t)                                  \
    X(U32, uint32_t) X(I32, int32_t) X(U64, uint64_t) X(I64, int64_t)
#define X(code, T) ACCESSORS(T)
INTEGERS(X)
#undef X
ACCESSORS(float)
ACCESSORS(double)

#define EACH for (ptrdiff_t i = 0; i < n; i++)

/* Bits of magnitude that each type holds exactly. */
static const int precision[DTYPES] = {1, 8, 7, 16, 15, 32, 31, 64, 63, 11, 24, 53};

INLINE bool is_float(Dtype dtype) { return dtype >= F16; }
INLINE bool is_signed(Dtype dtype) { return dtype == I8 || dtype == I16 || dtype == I32 || dtype == I64; }

bool cast_is_allowed(Cast cast) {
    /* A dark image on a scale of 0..1 has only whole values, so floats never become uint8 unasked. */
    return cast.lossy || !is_float(cast.from) || (cast.to != U8 && (cast.to != F16 || cast.from == F16));
}

bool cast_can_fail(Cast cast) {
    if (is_float(cast.from)) return cast.to < cast.from || cast.finite;
    if (is_signed(cast.from) && !is_signed(cast.to) && !is_float(cast.to)) return true;
    return precision[cast.to] < precision[cast.from];
}

INLINE uint32_t bits_of(float value) { return get_uint32_t((const char *)&value, 0); }
INLINE float float_of(uint32_t bits) { return get_float((const char *)&bits, 0); }

enum { FLOAT_INFINITY = 0x7f800000, HALF_OVERFLOW = 0x477ff000 /* 65520 */, REBIAS = 112 << 23 };

INLINE float from_half(uint16_t half) {
    uint32_t magnitude = half & 0x7fffu, shifted = magnitude << 13;
    uint32_t bits = magnitude < 0x400    ? bits_of((float)(int32_t)magnitude * 0x1p-24f)
                    : magnitude < 0x7c00 ? shifted + REBIAS
                                         : shifted | FLOAT_INFINITY;
    return float_of(bits | (uint32_t)(half & 0x8000u) << 16);
}

INLINE uint16_t to_half(float value) {
    uint32_t magnitude = bits_of(value) & 0x7fffffff;
    /* Beside 0.5 a float's last bit is worth 2^-24, so the addition rounds to a subnormal half. */
    uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    uint32_t normal = (magnitude - REBIAS + 0xfff + (magnitude >> 13 & 1)) >> 13;
    uint32_t half = magnitude < REBIAS + (1 << 23) ? subnormal
                    : magnitude < HALF_OVERFLOW    ? normal
                    : magnitude <= FLOAT_INFINITY  ? 0x7c00
                                                   : 0x7e00 | (magnitude >> 13 & 0x3ff);
    return (uint16_t)(half | (bits_of(value) >> 16 & 0x8000));
}

static bool halves_portable(char *restrict out, const char *restrict in, ptrdiff_t n) {
    int bad = 0;
    EACH {
        uint32_t magnitude = get_uint32_t(in, i) & 0x7fffffff;
        bad |= magnitude - HALF_OVERFLOW < FLOAT_INFINITY - HALF_OVERFLOW;
        put_uint16_t(out, i, to_half(get_float(in, i)));
    }
    return !bad;
}

typedef bool (*Halves)(char *out, const char *floats, ptrdiff_t n);

INLINE bool floats_from_doubles(char *restrict out, const char *restrict in, ptrdiff_t n) {
    int64_t bad = 0;
    EACH {
        double value = get_double(in, i);
        bad |= (fabs(value) >= 0x1.ffffffp127) & (fabs(value) < INFINITY);
        put_float(out, i, (float)value);
    }
    return !bad;
}

INLINE bool halves_from_doubles(char *out, double *wide, ptrdiff_t n, Halves halves) {
    /* Rounding twice can miss the nearest half, unless the first step truncates and keeps a trace
       of what it cut in the last bit. */
    const uint64_t cut = (UINT64_C(1) << 29) - 1;
    char floats[BLOCK * sizeof(float)];
    EACH {
        uint64_t bits = get_uint64_t((char *)wide, i);
        put_uint64_t((char *)wide, i, (bits | ((bits & cut) + cut)) & ~cut);
    }
    return floats_from_doubles(floats, (char *)wide, n) && halves(out, floats, n);
}

INLINE void load_integers(int64_t *restrict wide, const char *restrict in, ptrdiff_t n, Dtype from) {
    switch (from) {
#define X(code, T) case code: EACH wide[i] = (int64_t)get_##T(in, i); break;
        INTEGERS(X)
#undef X
    default: EACH wide[i] = in[i] != 0;
    }
}

INLINE void load_doubles(double *restrict wide, const char *restrict in, ptrdiff_t n, Dtype from) {
    switch (from) {
#define X(code, T) case code: EACH wide[i] = (double)get_##T(in, i); break;
        INTEGERS(X) X(F32, float) X(F64, double)
#undef X
    case F16: EACH wide[i] = from_half(get_uint16_t(in, i)); break;
    default: EACH wide[i] = in[i] != 0;
    }
}

INLINE bool store_integers(char *restrict out, const int64_t *restrict wide, ptrdiff_t n, Cast cast) {
    /* A uint64 past 2^63 was loaded as a negative number, and fits no other integer type. */
    int64_t high = INT64_MAX >> (63 - MIN_OF(precision[cast.to], 63));
    int64_t low = is_signed(cast.to) && cast.from != U64 ? -high - 1 : 0, bad = 0;
    EACH bad |= (wide[i] < low) | (wide[i] > high);
    switch (size_of(cast.to)) {
    case 1: EACH put_uint8_t(out, i, (uint8_t)wide[i]); break;
    case 2: EACH put_uint16_t(out, i, (uint16_t)wide[i]); break;
    case 4: EACH put_uint32_t(out, i, (uint32_t)wide[i]); break;
    default: EACH put_int64_t(out, i, wide[i]);
    }
    return !bad;
}

INLINE bool store_doubles(char *restrict out, double *restrict wide, ptrdiff_t n, Cast cast, Halves halves) {
    Dtype to = cast.to;
    if (to == F16) return halves_from_doubles(out, wide, n, halves);
    if (to == F32) return floats_from_doubles(out, (char *)wide, n);
    if (to == F64) return memcpy(out, wide, (size_t)n * sizeof *wide), true;

    double end = ldexp(1, precision[to]), low = is_signed(to) ? -end : 0;
    int64_t good = 1;
    if (!cast.lossy) EACH good &= nearbyint(wide[i]) == wide[i];
    EACH {
        wide[i] = nearbyint(wide[i]);
        good &= (wide[i] >= low) & (wide[i] < end); /* NaN fails both */
    }
    if (!good) return false;
    switch (to == BOOL8 ? U8 : to) {
#define X(code, T) case code: EACH put_##T(out, i, (T)wide[i]); break;
        INTEGERS(X)
#undef X
    default: break;
    }
    return true;
}

/* Rounds integers, once, to a float type that is too short for some. False if one changed. */
static bool round_integers(double *wide, const int64_t *whole, ptrdiff_t n, Cast cast) {
    bool exact = true;
    EACH {
        bool negative = cast.from != U64 && whole[i] < 0;
        uint64_t magnitude = negative ? 0 - (uint64_t)whole[i] : (uint64_t)whole[i];
        uint64_t lowest_bit = magnitude & (0 - magnitude);
        exact &= !magnitude || magnitude >> precision[cast.to] < lowest_bit;
        double value = cast.to == F32 ? (float)magnitude : (double)magnitude;
        wide[i] = negative ? -value : value;
    }
    return exact;
}

INLINE bool cast_block(char *out, const char *in, ptrdiff_t n, Cast cast, Halves halves) {
    int64_t whole[BLOCK];
    double wide[BLOCK];
    bool exact_as_double = size_of(cast.from) < 8 && (cast.lossy || !cast_can_fail(cast));
    if (is_float(cast.from) || (is_float(cast.to) && exact_as_double)) {
        load_doubles(wide, in, n, cast.from);
    } else {
        load_integers(whole, in, n, cast.from);
        if (!is_float(cast.to)) return store_integers(out, whole, n, cast);
        if (!round_integers(wide, whole, n, cast) && !cast.lossy) return false;
    }
    return store_doubles(out, wide, n, cast, halves);
}

INLINE bool cast_any(char *restrict out, const char *restrict in, ptrdiff_t n, Cast cast, Halves halves) {
    if (cast.from == cast.to) return memcpy(out, in, (size_t)(n * size_of(cast.to))), true;
    if (cast.from == F32 && cast.to == F16) return halves(out, in, n);
    if (cast.from == F64 && cast.to == F32) return floats_from_doubles(out, in, n);
    if (cast.from == U8 && cast.to == F32) {
        EACH put_float(out, i, get_uint8_t(in, i));
        return true;
    }
    for (ptrdiff_t at = 0; at < n; at += BLOCK)
        if (!cast_block(out + at * size_of(cast.to), in + at * size_of(cast.from),
                        MIN_OF(BLOCK, n - at), cast, halves))
            return false;
    return true;
}

/* For the floats that fill a word: the top bit of each, and the lowest bit of its exponent. Adding
   that to an exponent of all ones, which NaN and infinity have, carries into the top bit. */
static const struct { uint64_t sign, unit; } float_bits[DTYPES] = {
    [F16] = {0x8000800080008000, 0x0400040004000400},
    [F32] = {0x8000000080000000, 0x0080000000800000},
    [F64] = {0x8000000000000000, 0x0010000000000000},
};

/* Copies the floats too, if `copies`. */
INLINE bool scan_floats(char *restrict out, const char *restrict in, ptrdiff_t bytes, Dtype dtype, bool copies) {
    uint64_t sign = float_bits[dtype].sign, unit = float_bits[dtype].unit, carries = 0;
    for (ptrdiff_t i = 0; i < bytes / 8; i++) {
        carries |= (get_uint64_t(in, i) & (sign - unit)) + unit;
        if (copies) put_uint64_t(out, i, get_uint64_t(in, i));
    }
    ptrdiff_t at = bytes & ~7;
    if (bytes & 4) {
        carries |= (get_uint32_t(in + at, 0) & (sign - unit)) + unit;
        if (copies) memcpy(out + at, in + at, 4);
        at += 4;
    }
    if (bytes & 2) {
        carries |= (get_uint16_t(in + at, 0) & (sign - unit)) + unit;
        if (copies) memcpy(out + at, in + at, 2);
    }
    return !(carries & sign);
}

/* Looks at each block of the result while it is in the first-level cache. */
bool cast_finite(char *out, const char *in, ptrdiff_t n, Cast cast) {
    ptrdiff_t from = size_of(cast.from), to = size_of(cast.to);
    if (cast.from == cast.to) return kernels.copy_finite(out, in, n * to, cast.to);
    for (ptrdiff_t at = 0; at < n; at += 4 * BLOCK) {
        ptrdiff_t count = MIN_OF(4 * BLOCK, n - at);
        if (!kernels.cast(out + at * to, in + at * from, count, cast) || !kernels.copy_finite(NULL, out + at * to, count * to, cast.to))
            return false;
    }
    return true;
}

bool cast_portable(char *out, const char *in, ptrdiff_t n, Cast cast) {
    return cast_any(out, in, n, cast, halves_portable);
}

bool copy_finite_portable(char *out, const char *in, ptrdiff_t bytes, Dtype dtype) {
    return out ? scan_floats(out, in, bytes, dtype, true) : scan_floats(NULL, in, bytes, dtype, false);
}

#ifdef AVX2
AVX2 static bool halves_avx2(char *out, const char *in, ptrdiff_t n) {
    /* Offset so that the finite values that overflow become the smallest unsigned numbers. */
    __m256i least = _mm256_set1_epi32(-1);
    ptrdiff_t i = 0;
    for (; i + 8 <= n; i += 8) {
        __m256i bits = _mm256_loadu_si256((const void *)(in + 4 * i));
        __m256i magnitude = _mm256_and_si256(bits, _mm256_set1_epi32(0x7fffffff));
        least = _mm256_min_epu32(least, _mm256_sub_epi32(magnitude, _mm256_set1_epi32(HALF_OVERFLOW)));
        _mm_storeu_si128((void *)(out + 2 * i),
                         _mm256_cvtps_ph(_mm256_castsi256_ps(bits), _MM_FROUND_TO_NEAREST_INT));
    }
    __m256i limit = _mm256_set1_epi32(FLOAT_INFINITY - HALF_OVERFLOW);
    bool good = _mm256_movemask_epi8(_mm256_cmpeq_epi32(_mm256_min_epu32(least, limit), limit)) == -1;
    return good && halves_portable(out + 2 * i, in + 4 * i, n - i);
}

AVX2 bool cast_avx2(char *out, const char *in, ptrdiff_t n, Cast cast) {
    return cast_any(out, in, n, cast, halves_avx2);
}

AVX2 bool copy_finite_avx2(char *out, const char *in, ptrdiff_t bytes, Dtype dtype) {
    return out ? scan_floats(out, in, bytes, dtype, true) : scan_floats(NULL, in, bytes, dtype, false);
}
#endif
