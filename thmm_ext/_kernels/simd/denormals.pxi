# Denormals cost x86 about 100 cycles each, so a kernel flushes them on its own thread until it returns.
# That is for speed alone: no result may depend on it, since not every processor and compiler has the setting.

cdef extern from *:
    """
    #if defined(__SSE2__) || defined(_M_X64)
    #include <xmmintrin.h>
    #define FLUSH_BITS 0x8040u
    #define float_control() _mm_getcsr()
    #define set_float_control(bits) _mm_setcsr(bits)
    #elif defined(__aarch64__) && defined(__GNUC__)
    #define FLUSH_BITS 0x1000000u
    static inline unsigned float_control() {
        uint64_t bits;
        __asm__ __volatile__("mrs %0, fpcr" : "=r"(bits));
        return (unsigned)bits;
    }
    #define set_float_control(bits) __asm__ __volatile__("msr fpcr, %0" : : "r"((uint64_t)(bits)) : "memory")
    #else
    #define FLUSH_BITS 0u
    #define float_control() 0u
    #define set_float_control(bits) (void)(bits)
    #endif
    """
    const unsigned FLUSH_BITS
    unsigned float_control() noexcept nogil
    void set_float_control(unsigned bits) noexcept nogil

cdef bint flushing = True


def set_flushing(bint on):
    """For the tests: with it off, this module computes as it does where denormals cannot be flushed."""
    global flushing
    flushing = on


cdef inline unsigned flush_denormals() noexcept nogil:
    """Return what `restore_denormals` takes."""
    cdef unsigned old = float_control()
    if flushing:
        set_float_control(old | FLUSH_BITS)
    return old


cdef inline void restore_denormals(unsigned old) noexcept nogil:
    set_float_control(old)
