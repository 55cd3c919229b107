// Vectors of LANES, which is how many neighbouring outputs a work item computes.

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#if LANES == 1
#define WIDE(name) name
#define LOAD(from) (*(from))
#define STORE(value, to) (*(to) = (value))
#else
#define WIDE(name) JOIN(name, LANES)
#define LOAD(from) WIDE(vload)(0, from)
#define STORE(value, to) WIDE(vstore)(value, 0, to)
#endif
typedef WIDE(float) Floats;
typedef WIDE(int) Ints;
typedef WIDE(uint) Words;

// The bits are loaded first, since a compiler may not make one load of `vloada_half`.
INLINE Floats load_halves(global const uchar *at) {
#if LANES == 1
    return vload_half(0, (global const half *)at);
#else
    WIDE(ushort) bits = *(global const WIDE(ushort) *)at;
    return WIDE(vload_half)(0, (const half *)&bits);
#endif
}
