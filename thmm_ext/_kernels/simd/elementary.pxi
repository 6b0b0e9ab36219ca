# exp and log on vectors, by polynomials that are as accurate as the precision in use.

cdef extern from *:
    """
    #include <float.h>
    #define SMALLEST_NORMAL (SINGLE ? FLT_MIN : DBL_MIN)
    #define FRACTION (SINGLE ? 23 : 52)
    #define BIAS (SINGLE ? 127 : 1023)
    #define LN2 0.6931471805599453
    #if THMM_BYTES
    typedef double dvec __attribute__((vector_size(LANES * 8), aligned(8)));
    #define tally(total, v) (*(dvec*)(total) += __builtin_convertvector(v, dvec))
    #else
    #define tally(total, v) (*(total) += (v))
    #endif
    """
    void tally(double* total, vec v) noexcept nogil  # add each lane to its double
    const int FRACTION
    const int BIAS
    const double LN2
    const double SMALLEST_NORMAL

ctypedef struct Wide:  # m * 2**e. Zero is (0, -inf)
    vec m
    vec e


cdef inline double whole_unit() noexcept nogil:
    """The number from which on a real has no fraction."""
    return <double>(<int64_t>1 << FRACTION)


cdef inline vec power_of_two(vec n) noexcept nogil:
    """2**n for whole n within the exponent's range."""
    return from_bits(to_bits(n + splat(1.5 * whole_unit() + BIAS)) << FRACTION)


cdef inline vec scaled(vec m, vec n) noexcept nogil:
    """m * 2**n; 0 if n is below the exponent's range or NaN, whatever m is."""
    return if_less(splat(-BIAS), n, m * power_of_two(n), splat(0))


cdef inline vec exponent_of(vec x) noexcept nogil:
    return from_bits((to_bits(x) >> FRACTION) | to_bits(splat(whole_unit()))) - splat(whole_unit() + BIAS)


cdef inline vec mantissa_of(vec x) noexcept nogil:
    return from_bits((to_bits(x) & ~to_bits(splat(-INFINITY))) | to_bits(splat(1)))


cdef inline vec nearest_whole(vec x) noexcept nogil:
    return (x + splat(1.5 * whole_unit())) - splat(1.5 * whole_unit())


cdef inline vec exp2_fraction(vec r) noexcept nogil:
    """2**r for |r| <= 1/2, by Taylor's series."""
    cdef vec y = r * splat(LN2), p = splat(1.0 / 720)
    if not SINGLE:
        p = splat(1.0 / 479001600) * y + splat(1.0 / 39916800)
        p = ((p * y + splat(1.0 / 3628800)) * y + splat(1.0 / 362880)) * y + splat(1.0 / 40320)
        p = (p * y + splat(1.0 / 5040)) * y + splat(1.0 / 720)
    p = ((p * y + splat(1.0 / 120)) * y + splat(1.0 / 24)) * y + splat(1.0 / 6)
    return ((p * y + splat(0.5)) * y + splat(1)) * y + splat(1)


cdef inline vec vexp(vec x) noexcept nogil:
    """exp(x) for x <= 0; 0 for NaN."""
    cdef vec t = x * splat(1 / LN2)
    cdef vec n = nearest_whole(t)
    return scaled(exp2_fraction(t - n), n)


cdef inline Wide wide_exp(vec x) noexcept nogil:
    """exp(x) for x <= 0, however small."""
    cdef vec t = x * splat(1 / LN2), far = splat(-0.5 * whole_unit())
    cdef Wide result
    result.e = if_less(t, far, t, nearest_whole(t))
    result.m = exp2_fraction(if_less(t, far, splat(0), t - result.e))
    result.m = if_equal(t, splat(-INFINITY), splat(0), result.m)
    return result


cdef inline vec vlog(vec x) noexcept nogil:
    """log(x) for finite x >= 0, from log(m) = 2 atanh((m - 1) / (m + 1))."""
    cdef vec m = mantissa_of(x), e = exponent_of(x), root = splat(1.4142135623730951)
    e = if_less(root, m, e + splat(1), e)
    m = if_less(root, m, m * splat(0.5), m)
    cdef vec s = (m - splat(1)) / (m + splat(1))
    cdef vec z = s * s, p = splat(2.0 / 9)
    if not SINGLE:
        p = ((splat(2.0 / 21) * z + splat(2.0 / 19)) * z + splat(2.0 / 17)) * z + splat(2.0 / 15)
        p = ((p * z + splat(2.0 / 13)) * z + splat(2.0 / 11)) * z + splat(2.0 / 9)
    p = (((p * z + splat(2.0 / 7)) * z + splat(2.0 / 5)) * z + splat(2.0 / 3)) * z + splat(2)
    return if_equal(x, splat(0), splat(-INFINITY), p * s + e * splat(LN2))
