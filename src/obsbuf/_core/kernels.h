/* The part of the core that moves bytes. Nothing declared here allocates or touches a Python
   object, so all of it runs without the GIL. Callers have checked every length; no pointer needs
   to be aligned, and input never overlaps output. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline, unused))
/* Into the second-level cache, which can wait for several times as many lines as the first. */
#define PREFETCH(address) __builtin_prefetch((const void *)(address), 0, 2)
#define PREFETCH_NEAR(address) __builtin_prefetch((const void *)(address), 0, 3)
#else
#define INLINE static __forceinline
#define PREFETCH(address) ((void)0)
#define PREFETCH_NEAR(address) ((void)0)
#endif

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,f16c")))
#endif

#define MIN_OF(a, b) ((a) < (b) ? (a) : (b))

/* In the order of DTYPES in _contract/field.py. */
typedef enum { BOOL8, U8, I8, U16, I16, U32, I32, U64, I64, F16, F32, F64, DTYPES } Dtype;

INLINE ptrdiff_t size_of(Dtype dtype) {
    return dtype <= I8 ? 1 : dtype <= I16 || dtype == F16 ? 2 : dtype <= I32 || dtype == F32 ? 4 : 8;
}

typedef struct {
    Dtype from, to;
    bool swapped; /* the input has the other byte order */
    bool lossy;
    bool finite; /* NaN and infinity do not fit. It says nothing unless both types are floats. */
} Cast;

bool cast_is_allowed(Cast cast); /* by the types alone */
bool cast_can_fail(Cast cast);   /* for some value */

/* Pixels of `group` elements of `size` bytes, of which the first `planes` are kept. */
enum { MAX_GROUP = 16 };
typedef struct {
    ptrdiff_t size, group, planes, plane_stride;
    ptrdiff_t ahead; /* a comparison prefetches what lies this far past each place in the planes */
} Pixels;

typedef struct {
    const char *name;
    /* `n` contiguous values in native byte order. False if one does not fit, `finite` aside. */
    bool (*cast)(char *out, const char *in, ptrdiff_t n, Cast cast);
    /* memcpy for floats of one type. False if one is NaN or infinite. A NULL `out` only checks. */
    bool (*copy_finite)(char *out, const char *in, ptrdiff_t bytes, Dtype dtype);
    void (*split)(char *planes, const char *pixels, ptrdiff_t n, Pixels format);
    /* Whether `split` would leave `planes` as they are. */
    bool (*matches)(const char *planes, const char *pixels, ptrdiff_t n, Pixels format);
    void (*join)(char *pixels, const char *planes, ptrdiff_t n, Pixels format);
    /* memcpy past the cache. Its stores are fenced when it returns. */
    void (*stream)(char *out, const char *in, size_t bytes);
} Kernels;

extern Kernels kernels;
/* Sets `kernels`. False if `forced` cannot run here: a quiet fallback would let a test pass on a
   path that it never ran. */
bool choose_kernels(const char *forced);

bool cast_finite(char *out, const char *in, ptrdiff_t n, Cast cast); /* as `kernels.cast`, for `finite` */
bool cast_portable(char *out, const char *in, ptrdiff_t n, Cast cast);
bool copy_finite_portable(char *out, const char *in, ptrdiff_t bytes, Dtype dtype);
#ifdef AVX2
AVX2 bool copy_finite_avx2(char *out, const char *in, ptrdiff_t bytes, Dtype dtype);
AVX2 bool cast_avx2(char *out, const char *in, ptrdiff_t n, Cast cast);
#endif

/* A copy between two strided arrays of one shape. Fill `cast`, `ndim` and `axes`, prepare it once,
   then run it on any number of pointers. */
enum { MAX_AXES = 32 };
typedef struct {
    ptrdiff_t size, in, out; /* the strides count bytes */
} Axis;

typedef struct {
    Cast cast;
    int ndim;
    Axis axes[MAX_AXES + 1];
    enum { EMPTY, CONTIGUOUS, STRIDED, SPLIT, JOIN } method;
    Axis run, channels; /* what one kernel call covers; `axes` keeps the loops around it */
    bool plain;         /* the whole copy is one memcpy, or one `copy_finite` */
} Copy;

void copy_prepare(Copy *copy);
/* False if a value does not fit, with `out` partly written. A NULL `out` only checks. */
bool copy_run(const Copy *copy, char *out, const char *in);
/* Whether the copy would succeed and leave `out` as it is. The caller writes next at `out + ahead`,
   which is fetched meanwhile: a comparison alone would leave the memory bus idle. `out` is taken
   to hold values that fit. */
bool copy_matches(const Copy *copy, const char *out, const char *in, ptrdiff_t ahead);

/* How a batch is gathered. */
enum {
    TASK_BYTES = 1 << 16,
    BYTES_PER_THREAD = 1 << 19, /* less would not repay waking one */
    STREAMED_BATCH = 1 << 23,   /* a larger batch leaves the cache before anyone reads it */
    STREAMED_FIELD = 1 << 12,
};

/* Calls `task(context, i)` for each i below `count`, on up to `threads` threads with the caller's. */
void run_parallel(void (*task)(void *, ptrdiff_t), void *context, ptrdiff_t count, int threads);
