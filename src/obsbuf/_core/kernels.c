/* Pixels to planes and back, streaming copies, and the choice of instruction set. */
#include "kernels.h"

#ifdef AVX2
#include <cpuid.h>
#ifndef __clang__ /* GCC cannot see that a run-time `group` fills every vector that it reads */
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#endif

/* Calls `body` with the usual values as constants, so that the compiler can unroll and vectorize. */
#define BY_SIZE(body, ...)                                                                         \
    (format.size == 1   ? body(__VA_ARGS__, 1)                                                     \
     : format.size == 2 ? body(__VA_ARGS__, 2)                                                     \
     : format.size == 4 ? body(__VA_ARGS__, 4)                                                     \
                        : body(__VA_ARGS__, 8))
#define BY_GROUP(body, ...)                                                                        \
    (format.group == 2   ? body(__VA_ARGS__, 2)                                                    \
     : format.group == 3 ? body(__VA_ARGS__, 3)                                                    \
     : format.group == 4 ? body(__VA_ARGS__, 4)                                                    \
     : format.group == 6 ? body(__VA_ARGS__, 6)                                                    \
                         : body(__VA_ARGS__, format.group))

typedef enum { TO_PLANES, TO_PIXELS, COMPARE } Action;

INLINE bool shuffle_elements(char *restrict planes, char *restrict pixels, ptrdiff_t n, Pixels format,
                             Action action, ptrdiff_t group, ptrdiff_t size) {
    char difference = 0;
    for (ptrdiff_t c = 0; c < format.planes; c++)
        for (ptrdiff_t i = 0; i < n; i++) {
            char *planar = planes + c * format.plane_stride + i * size, *packed = pixels + (i * group + c) * size;
            if (action == TO_PLANES) memcpy(planar, packed, (size_t)size);
            else if (action == TO_PIXELS) memcpy(packed, planar, (size_t)size);
            else for (ptrdiff_t byte = 0; byte < size; byte++) difference |= planar[byte] ^ packed[byte];
        }
    return !difference;
}

#define SHUFFLE_ELEMENTS(...) BY_SIZE(shuffle_elements, __VA_ARGS__)

static void split_portable(char *planes, const char *pixels, ptrdiff_t n, Pixels format) {
    BY_GROUP(SHUFFLE_ELEMENTS, planes, (char *)pixels, n, format, TO_PLANES);
}

static bool matches_portable(const char *planes, const char *pixels, ptrdiff_t n, Pixels format) {
    return BY_GROUP(SHUFFLE_ELEMENTS, (char *)planes, (char *)pixels, n, format, COMPARE);
}

static void join_portable(char *pixels, const char *planes, ptrdiff_t n, Pixels format) {
    BY_GROUP(SHUFFLE_ELEMENTS, (char *)planes, pixels, n, format, TO_PIXELS);
}

static void stream_portable(char *out, const char *in, size_t bytes) { memcpy(out, in, bytes); }

#ifdef AVX2
/* Each 128-bit half of a register turns `group` vectors of pixels into one vector for each plane.
   A byte's place among the pixels, less 16 for each earlier vector, is its shuffle index; an index
   outside 0..15 is made to select zero, so the shuffles of all vectors can be ORed together. */
AVX2 INLINE __m256i select_from(__m256i places, ptrdiff_t vector) {
    __m256i local = _mm256_sub_epi8(places, _mm256_set1_epi8((char)(16 * vector)));
    return _mm256_adds_epu8(local, _mm256_set1_epi8(0x70));
}

AVX2 INLINE __m256i mix(const __m256i *vectors, const __m256i *masks, ptrdiff_t group) {
    __m256i result = _mm256_shuffle_epi8(vectors[0], masks[0]);
    for (ptrdiff_t j = 1; j < group; j++)
        result = _mm256_or_si256(result, _mm256_shuffle_epi8(vectors[j], masks[j]));
    return result;
}

/* `places` says, for each byte of `count` output vectors, where it is in as many input vectors. */
AVX2 INLINE void make_masks(__m256i *masks, const uint8_t *places, ptrdiff_t count) {
    for (ptrdiff_t c = 0; c < count; c++) {
        __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)(places + 16 * c)));
        for (ptrdiff_t j = 0; j < count; j++) masks[c * count + j] = select_from(both, j);
    }
}

/* Where byte `i` of plane `c` is among the pixels. */
INLINE ptrdiff_t place_of(ptrdiff_t c, ptrdiff_t i, ptrdiff_t size, ptrdiff_t group) {
    return (i & -size) * group + c * size + (i & (size - 1));
}

AVX2 INLINE void emit(char *out, __m256i value, Action action, __m256i *difference, ptrdiff_t ahead) {
    if (action == COMPARE) PREFETCH((uintptr_t)out + (uintptr_t)ahead);
    if (action == TO_PLANES) _mm256_storeu_si256((void *)out, value);
    else *difference = _mm256_or_si256(*difference, _mm256_xor_si256(value, _mm256_loadu_si256((void *)out)));
}

/* An even group takes half the shuffles: each half of its vectors gives 8 bytes of two planes at
   once, and the halves are then paired up. */
AVX2 INLINE bool split_vectors(char *planes, const char *pixels, ptrdiff_t bytes, Pixels format,
                               Action action, ptrdiff_t group) {
    __m256i masks[MAX_GROUP * MAX_GROUP], vectors[MAX_GROUP], difference = _mm256_setzero_si256();
    uint8_t places[16 * MAX_GROUP];
    ptrdiff_t paired = group % 2 ? 1 : 2, count = group / paired, width = 16 / paired;
    for (ptrdiff_t i = 0; i < 16 * count; i++) places[i] = (uint8_t)place_of(i / width, i % width, format.size, group);
    make_masks(masks, places, count);

    for (ptrdiff_t at = 0; at < bytes; at += 32, pixels += 32 * group) {
        for (ptrdiff_t j = 0; j < group; j++)
            vectors[j] = _mm256_loadu2_m128i((const void *)(pixels + 16 * (group + j)),
                                             (const void *)(pixels + 16 * j));
        for (ptrdiff_t j = 0, c = 0; j < count && c < format.planes; j++, c += paired) {
            char *out = planes + c * format.plane_stride + at;
            __m256i first = mix(vectors, masks + j * count, count);
            if (paired == 2) {
                __m256i second = mix(vectors + count, masks + j * count, count);
                if (c + 1 < format.planes)
                    emit(out + format.plane_stride, _mm256_unpackhi_epi64(first, second), action, &difference, format.ahead);
                first = _mm256_unpacklo_epi64(first, second);
            }
            emit(out, first, action, &difference, format.ahead);
        }
    }
    return _mm256_testz_si256(difference, difference);
}

AVX2 INLINE void join_vectors(char *pixels, const char *planes, ptrdiff_t bytes, Pixels format, ptrdiff_t group) {
    __m256i masks[MAX_GROUP * MAX_GROUP], vectors[MAX_GROUP];
    uint8_t places[16 * MAX_GROUP];
    for (ptrdiff_t i = 0; i < 16 * group; i++) places[place_of(i / 16, i % 16, format.size, group)] = (uint8_t)i;
    make_masks(masks, places, group);
    for (ptrdiff_t at = 0; at < bytes; at += 32, pixels += 32 * group) {
        for (ptrdiff_t c = 0; c < group; c++)
            vectors[c] = _mm256_loadu_si256((const void *)(planes + c * format.plane_stride + at));
        for (ptrdiff_t j = 0; j < group; j++)
            _mm256_storeu2_m128i((void *)(pixels + 16 * (group + j)), (void *)(pixels + 16 * j),
                                 mix(vectors, masks + j * group, group));
    }
}

/* The channels dropped from the last pixel may lie outside the array, so no vector reads it. */
INLINE ptrdiff_t vector_bytes(ptrdiff_t n, Pixels format) {
    return (n - (format.planes < format.group)) * format.size & ~31;
}

AVX2 static bool matches_avx2(const char *planes, const char *pixels, ptrdiff_t n, Pixels format) {
    ptrdiff_t bytes = vector_bytes(n, format);
    return BY_GROUP(split_vectors, (char *)planes, pixels, bytes, format, COMPARE) &&
           matches_portable(planes + bytes, pixels + bytes * format.group, n - bytes / format.size, format);
}

AVX2 static void split_avx2(char *planes, const char *pixels, ptrdiff_t n, Pixels format) {
    ptrdiff_t bytes = vector_bytes(n, format);
    BY_GROUP(split_vectors, planes, pixels, bytes, format, TO_PLANES);
    split_portable(planes + bytes, pixels + bytes * format.group, n - bytes / format.size, format);
}

AVX2 static void join_avx2(char *pixels, const char *planes, ptrdiff_t n, Pixels format) {
    ptrdiff_t bytes = vector_bytes(n, format);
    BY_GROUP(join_vectors, pixels, planes, bytes, format);
    join_portable(pixels + bytes * format.group, planes + bytes, n - bytes / format.size, format);
}

AVX2 static void stream_avx2(char *out, const char *in, size_t bytes) {
    size_t at = MIN_OF(bytes, (0 - (uintptr_t)out) % 64);
    memcpy(out, in, at);
    _mm_sfence(); /* non-temporal stores escape release ordering, on both sides */
    for (; at + 64 <= bytes; at += 64) {
        _mm256_stream_si256((void *)(out + at), _mm256_loadu_si256((const void *)(in + at)));
        _mm256_stream_si256((void *)(out + at + 32), _mm256_loadu_si256((const void *)(in + at + 32)));
    }
    _mm_sfence();
    memcpy(out + at, in + at, bytes - at);
}

static bool has_avx2(void) {
    unsigned a, b, c, d; /* not every compiler's __builtin_cpu_supports knows F16C */
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
}
#endif

Kernels kernels;

static bool take(Kernels candidate, const char *forced) {
    kernels = candidate;
    return !forced || !strcmp(forced, candidate.name);
}

bool choose_kernels(const char *forced) {
#ifdef AVX2
    Kernels avx2 = {"avx2", cast_avx2, copy_finite_avx2, split_avx2, matches_avx2, join_avx2, stream_avx2};
    if (has_avx2() && take(avx2, forced)) return true;
#endif
    Kernels portable = {"portable", cast_portable, copy_finite_portable, split_portable, matches_portable, join_portable, stream_portable};
    return take(portable, forced);
}
