/* Pixels to planes and back, streaming copies, and the choice of instruction set. */
#include "kernels.h"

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

INLINE void shuffle_elements(char *restrict out, const char *restrict in, ptrdiff_t n, Pixels format,
                             bool split, ptrdiff_t group, ptrdiff_t size) {
    for (ptrdiff_t c = 0; c < format.planes; c++)
        for (ptrdiff_t i = 0; i < n; i++) {
            ptrdiff_t planar = c * format.plane_stride + i * size, packed = (i * group + c) * size;
            memcpy(out + (split ? planar : packed), in + (split ? packed : planar), (size_t)size);
        }
}

#define SHUFFLE_ELEMENTS(...) BY_SIZE(shuffle_elements, __VA_ARGS__)

static void split_portable(char *planes, const char *pixels, ptrdiff_t n, Pixels format) {
    BY_GROUP(SHUFFLE_ELEMENTS, planes, pixels, n, format, true);
}

static void join_portable(char *pixels, const char *planes, ptrdiff_t n, Pixels format) {
    BY_GROUP(SHUFFLE_ELEMENTS, pixels, planes, n, format, false);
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

AVX2 INLINE void make_masks(__m256i *masks, ptrdiff_t size, ptrdiff_t group, bool split) {
    uint8_t places[16 * MAX_GROUP]; /* for each output byte, where it is in the input */
    for (ptrdiff_t c = 0; c < group; c++)
        for (ptrdiff_t i = 0; i < 16; i++) {
            ptrdiff_t within = i & (size - 1), packed = (i - within) * group + c * size + within;
            places[split ? 16 * c + i : packed] = (uint8_t)(split ? packed : 16 * c + i);
        }
    for (ptrdiff_t c = 0; c < group; c++) {
        __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128((void *)(places + 16 * c)));
        for (ptrdiff_t j = 0; j < group; j++) masks[c * group + j] = select_from(both, j);
    }
}

AVX2 INLINE void split_vectors(char *planes, const char *pixels, ptrdiff_t bytes, Pixels format, ptrdiff_t group) {
    __m256i masks[MAX_GROUP * MAX_GROUP], vectors[MAX_GROUP];
    make_masks(masks, format.size, group, true);
    for (ptrdiff_t at = 0; at < bytes; at += 32, pixels += 32 * group) {
        for (ptrdiff_t j = 0; j < group; j++)
            vectors[j] = _mm256_loadu2_m128i((const void *)(pixels + 16 * (group + j)),
                                             (const void *)(pixels + 16 * j));
        for (ptrdiff_t c = 0; c < group; c++)
            if (c < format.planes)
                _mm256_storeu_si256((void *)(planes + c * format.plane_stride + at),
                                    mix(vectors, masks + c * group, group));
    }
}

AVX2 INLINE void join_vectors(char *pixels, const char *planes, ptrdiff_t bytes, Pixels format, ptrdiff_t group) {
    __m256i masks[MAX_GROUP * MAX_GROUP], vectors[MAX_GROUP];
    make_masks(masks, format.size, group, false);
    for (ptrdiff_t at = 0; at < bytes; at += 32, pixels += 32 * group) {
        for (ptrdiff_t c = 0; c < group; c++)
            vectors[c] = _mm256_loadu_si256((const void *)(planes + c * format.plane_stride + at));
        for (ptrdiff_t j = 0; j < group; j++)
            _mm256_storeu2_m128i((void *)(pixels + 16 * (group + j)), (void *)(pixels + 16 * j),
                                 mix(vectors, masks + j * group, group));
    }
}

AVX2 static void split_avx2(char *planes, const char *pixels, ptrdiff_t n, Pixels format) {
    /* The channels dropped from the last pixel may lie outside the array, so no vector reads it. */
    ptrdiff_t bytes = (n - (format.planes < format.group)) * format.size & ~31;
    BY_GROUP(split_vectors, planes, pixels, bytes, format);
    split_portable(planes + bytes, pixels + bytes * format.group, n - bytes / format.size, format);
}

AVX2 static void join_avx2(char *pixels, const char *planes, ptrdiff_t n, Pixels format) {
    ptrdiff_t bytes = n * format.size & ~31;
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
#endif

#ifdef AVX2
#include <cpuid.h>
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
    if (has_avx2() && take((Kernels){"avx2", cast_avx2, split_avx2, join_avx2, stream_avx2}, forced))
        return true;
#endif
    return take((Kernels){"portable", cast_portable, split_portable, join_portable, stream_portable}, forced);
}
