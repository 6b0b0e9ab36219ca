# The SIMD vector that every kernel is written in. The build sets its width and its precision.
#
# Cython takes `vec` for a scalar and emits plain operators, which the compiler applies lane by lane.
# The few things that have no operator are spelled out below.

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

cdef extern from *:
    """
    #include <stdint.h>
    #include <string.h>
    typedef THMM_REAL real;
    typedef THMM_INTEGER integer;
    #if THMM_BYTES
    typedef real vec __attribute__((vector_size(THMM_BYTES), aligned(sizeof(real))));
    typedef integer ivec __attribute__((vector_size(THMM_BYTES)));
    #define lane(v, i) ((v)[i])
    #else
    typedef real vec;
    typedef integer ivec;
    #define lane(v, i) (v)
    #endif
    enum { LANES = sizeof(vec) / sizeof(real), SINGLE = sizeof(real) == 4 };
    #define splat(x) ((real)(x) - vec{})
    #define if_less(a, b, yes, no) ((a) < (b) ? (yes) : (no))
    #define if_equal(a, b, yes, no) ((a) == (b) ? (yes) : (no))
    static CYTHON_INLINE ivec to_bits(vec v) { ivec r; memcpy(&r, &v, sizeof r); return r; }
    static CYTHON_INLINE vec from_bits(ivec v) { vec r; memcpy(&r, &v, sizeof r); return r; }
    static CYTHON_INLINE vec swap_lanes(vec v, int distance) {
        ivec partner = {};
        for (int i = 0; i < LANES; i++) lane(partner, i) = i ^ distance;
    #if THMM_BYTES && !defined(__clang__)
        return __builtin_shuffle(v, partner);
    #else
        vec r = v;
        for (int i = 0; i < LANES; i++) lane(r, i) = lane(v, lane(partner, i));
        return r;
    #endif
    }
    """
    ctypedef double real
    ctypedef double vec
    ctypedef long long integer
    ctypedef long long ivec
    const int LANES
    const bint SINGLE
    real lane(vec v, int i) noexcept nogil
    vec splat(real x) noexcept nogil
    vec if_less(vec a, vec b, vec yes, vec no) noexcept nogil
    vec if_equal(vec a, vec b, vec yes, vec no) noexcept nogil
    ivec to_bits(vec v) noexcept nogil
    vec from_bits(ivec v) noexcept nogil
    vec swap_lanes(vec v, int distance) noexcept nogil

ctypedef Py_ssize_t index

lanes = LANES


cdef inline vec load(const real* source) noexcept nogil:
    return (<const vec*>source)[0]


cdef inline void store(real* target, vec v) noexcept nogil:
    (<vec*>target)[0] = v


cdef inline index padded(index n) noexcept nogil:
    """n rounded up to whole vectors."""
    return (n + LANES - 1) // LANES * LANES


cdef inline vec vmax(vec a, vec b) noexcept nogil:
    """The larger in each lane; a where either is NaN."""
    return if_less(a, b, b, a)


cdef inline vec across_max(vec v) noexcept nogil:
    """The largest lane, in every lane."""
    if LANES > 8:
        v = vmax(v, swap_lanes(v, 8))
    if LANES > 4:
        v = vmax(v, swap_lanes(v, 4))
    if LANES > 2:
        v = vmax(v, swap_lanes(v, 2))
    if LANES > 1:
        v = vmax(v, swap_lanes(v, 1))
    return v


cdef inline vec across_sum(vec v) noexcept nogil:
    """The sum of the lanes, in every lane."""
    if LANES > 8:
        v = v + swap_lanes(v, 8)
    if LANES > 4:
        v = v + swap_lanes(v, 4)
    if LANES > 2:
        v = v + swap_lanes(v, 2)
    if LANES > 1:
        v = v + swap_lanes(v, 1)
    return v


cdef inline void add_to(double* total, const real* part, index n) noexcept nogil:
    """Sums over frames are kept in double precision whatever the precision of each frame."""
    cdef index i
    for i in range(n):
        total[i] += part[i]


@cython.final
cdef class Arena:
    """Cache-aligned memory that is freed with this object. A vector may be read just past either end."""

    cdef void** last

    cdef void* take(self, size_t size, bint zeroed=True) except NULL:
        cdef void** block = <void**>malloc(size + 320)
        if block == NULL:
            raise MemoryError(f"cannot allocate {size / 1e9:.1f} GB of working memory")
        block[0] = self.last
        self.last = block
        cdef char* start = <char*>((<size_t>block + 191) & ~(<size_t>63))
        memset(start - 64, 0, size + 128 if zeroed else 64)
        memset(start + size, 0, 64)
        return start

    cdef real* reals(self, size_t n, bint zeroed=True) except NULL:
        return <real*>self.take(n * sizeof(real), zeroed)

    cdef double* doubles(self, size_t n) except NULL:
        return <double*>self.take(n * sizeof(double))

    def __dealloc__(self):
        cdef void** block
        while self.last != NULL:
            block = self.last
            self.last = <void**>block[0]
            free(block)
