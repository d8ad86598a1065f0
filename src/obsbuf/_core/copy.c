/* Transpose, cast and copy in one pass over memory. Where more than one of them is needed, a block
   at a time goes through scratch space that stays in the first-level cache. */
#include "kernels.h"

enum { SCRATCH = 16384, FEW_PIXELS = 32, COMPARED_BYTES = 512 };

static bool is_verbatim(Cast cast) { return cast.from == cast.to && !cast.swapped; }

INLINE bool convert(char *out, const char *in, ptrdiff_t n, Cast cast) {
    return (cast.finite ? cast_finite : kernels.cast)(out, in, n, cast);
}

/* Drops axes of one element and joins those that continue each other. False if there is nothing to copy. */
static bool merge_axes(Copy *copy) {
    int kept = 0;
    for (int i = 0; i < copy->ndim; i++) {
        Axis axis = copy->axes[i];
        if (axis.size == 0) return false;
        if (axis.size == 1) continue;
        if (kept && copy->axes[kept - 1].in == axis.in * axis.size &&
            copy->axes[kept - 1].out == axis.out * axis.size)
            axis.size *= copy->axes[--kept].size;
        copy->axes[kept++] = axis;
    }
    copy->ndim = kept;
    return true;
}

static Axis take_axis(Copy *copy, int index) {
    Axis axis = copy->axes[index];
    for (copy->ndim--; index < copy->ndim; index++) copy->axes[index] = copy->axes[index + 1];
    return axis;
}

void copy_prepare(Copy *copy) {
    ptrdiff_t in = size_of(copy->cast.from), out = size_of(copy->cast.to);
    copy->cast.finite &= copy->cast.from >= F16 && copy->cast.to >= F16;
    copy->plain = false;
    copy->method = EMPTY;
    if (!merge_axes(copy)) return;

    int last = copy->ndim - 1;
    Axis run = copy->run = last >= 0 && copy->axes[last].out == out ? take_axis(copy, last) : (Axis){1, in, out};
    copy->channels = (Axis){1, 0, 0};
    copy->method = run.in == in && !copy->cast.swapped ? CONTIGUOUS : STRIDED;
    copy->plain = copy->method == CONTIGUOUS && !copy->ndim && is_verbatim(copy->cast);
    if (run.in == in) return;

    for (int i = copy->ndim - 1; i >= 0; i--) {
        Axis axis = copy->axes[i];
        if (run.size >= FEW_PIXELS && (axis.in == in || axis.in == -in) && run.in % in == 0 &&
            run.in >= axis.size * in && run.in <= MAX_GROUP * in) {
            copy->method = SPLIT;
            copy->channels = take_axis(copy, i);
            return;
        }
        if (axis.size >= FEW_PIXELS && axis.in == in && run.size <= MAX_GROUP && axis.out == run.size * out) {
            copy->method = JOIN;
            copy->channels = run;
            copy->run = take_axis(copy, i);
            return;
        }
    }
}

INLINE void pick_sized(char *restrict out, const char *restrict in, ptrdiff_t n, ptrdiff_t stride, ptrdiff_t size) {
    for (ptrdiff_t i = 0; i < n; i++) memcpy(out + i * size, in + i * stride, (size_t)size);
}

static Pixels pixels_of(const Copy *split, ptrdiff_t plane_stride, ptrdiff_t ahead) {
    ptrdiff_t size = size_of(split->cast.from);
    return (Pixels){size, split->run.in / size, split->channels.size, plane_stride, ahead};
}

/* Puts `n` steps of the run in output order, still in the input's type. */
static void arrange(const Copy *copy, char *out, ptrdiff_t plane_stride, const char *in, ptrdiff_t n) {
    ptrdiff_t size = size_of(copy->cast.from), stride = copy->run.in, channels = copy->channels.size;
    if (copy->method == SPLIT) {
        if (copy->channels.in < 0) { /* reversed, as in BGR: start from the other end on both sides */
            in -= (channels - 1) * size;
            out += (channels - 1) * plane_stride;
            plane_stride = -plane_stride;
        }
        kernels.split(out, in, n, pixels_of(copy, plane_stride, 0));
    } else if (copy->method == JOIN) kernels.join(out, in, n, (Pixels){size, channels, channels, copy->channels.in, 0});
    else if (size == 1) pick_sized(out, in, n, stride, 1);
    else if (size == 2) pick_sized(out, in, n, stride, 2);
    else if (size == 4) pick_sized(out, in, n, stride, 4);
    else pick_sized(out, in, n, stride, 8);
}

static void swap_bytes(char *values, ptrdiff_t n, ptrdiff_t size) {
    for (; n; n--, values += size)
        for (ptrdiff_t low = 0, high = size - 1; low < high; low++, high--) {
            char byte = values[low];
            values[low] = values[high];
            values[high] = byte;
        }
}

static bool run_in_blocks(const Copy *copy, char *out, const char *in, bool compare) {
    _Alignas(64) char arranged[SCRATCH], converted[SCRATCH];
    Cast cast = copy->cast;
    ptrdiff_t size = size_of(cast.from), widest = size > size_of(cast.to) ? size : size_of(cast.to);
    ptrdiff_t block = SCRATCH / (widest * copy->channels.size) & ~31;
    ptrdiff_t planes = copy->method == SPLIT ? copy->channels.size : 1;

    for (ptrdiff_t at = 0; at < copy->run.size; at += block) {
        ptrdiff_t n = MIN_OF(block, copy->run.size - at), values = n * copy->channels.size / planes;
        const char *from = in + at * copy->run.in;
        if (copy->method != CONTIGUOUS) {
            arrange(copy, arranged, n * size, from, n);
            if (cast.swapped) swap_bytes(arranged, values * planes, size);
            from = arranged;
        }
        for (ptrdiff_t c = 0; c < planes; c++) {
            char *to = out ? out + at * copy->run.out + c * copy->channels.out : converted;
            if (!convert(compare ? converted : to, from + c * n * size, values, cast)) return false;
            if (compare && memcmp(converted, to, (size_t)(values * size_of(cast.to)))) return false;
        }
    }
    return true;
}

static bool run_from(const Copy *copy, int depth, char *out, const char *in, bool compare, ptrdiff_t ahead) {
    if (depth < copy->ndim) {
        Axis axis = copy->axes[depth];
        for (ptrdiff_t i = 0; i < axis.size; i++)
            if (!run_from(copy, depth + 1, out ? out + i * axis.out : NULL, in + i * axis.in, compare, ahead)) return false;
        return true;
    }
    if (compare && copy->method == SPLIT && is_verbatim(copy->cast) && copy->channels.in > 0)
        return kernels.matches(out, in, copy->run.size, pixels_of(copy, copy->channels.out, ahead));
    if (compare || !out) return run_in_blocks(copy, out, in, compare);
    if (copy->method == CONTIGUOUS) return convert(out, in, copy->run.size, copy->cast);
    if (!is_verbatim(copy->cast) || copy->cast.finite) return run_in_blocks(copy, out, in, false);
    arrange(copy, out, copy->channels.out, in, copy->run.size);
    return true;
}

bool copy_run(const Copy *copy, char *out, const char *in) {
    if (copy->method == EMPTY || (!out && !cast_can_fail(copy->cast))) return true;
    if (!copy->plain || !out) return run_from(copy, 0, out, in, false, 0);
    ptrdiff_t bytes = copy->run.size * copy->run.out;
    return copy->cast.finite ? kernels.copy_finite(out, in, bytes, copy->cast.to) : (memcpy(out, in, (size_t)bytes), true);
}

bool copy_matches(const Copy *copy, const char *out, const char *in, ptrdiff_t ahead) {
    if (!copy->plain) return copy->method == EMPTY || run_from(copy, 0, (char *)out, in, true, ahead);
    ptrdiff_t bytes = copy->run.size * copy->run.out;
    for (; bytes > COMPARED_BYTES; bytes -= COMPARED_BYTES, out += COMPARED_BYTES, in += COMPARED_BYTES) {
        for (ptrdiff_t at = 0; at < COMPARED_BYTES; at += 64) PREFETCH((uintptr_t)out + (uintptr_t)(ahead + at));
        if (memcmp(out, in, COMPARED_BYTES)) return false;
    }
    return !memcmp(out, in, (size_t)bytes);
}
