// NumPy's rules for the operations where C++ has other ones. Traced epilogues call these.
namespace numpy {

// A product is rounded by itself, as in NumPy, and never fused into the next addition.
__device__ __forceinline__ float multiply(float x, float y) { return __fmul_rn(x, y); }
__device__ __forceinline__ double multiply(double x, double y) { return __dmul_rn(x, y); }

// NaN wins.
template <typename T> __device__ __forceinline__ T maximum(T x, T y) { return x > y || x != x ? x : y; }
template <typename T> __device__ __forceinline__ T minimum(T x, T y) { return x < y || x != x ? x : y; }

template <typename T> __device__ __forceinline__ T sign(T x) { return x != x ? x : T((x > 0) - (x < 0)); }

// Integers wrap on overflow, which C++ promises only for unsigned ones.
template <typename T> __device__ __forceinline__ unsigned long long wrapping(T x) { return x; }

// Division rounds down, a remainder has the divisor's sign, and a zero divisor gives 0.
template <typename T> __device__ __forceinline__ T integer_floor_divide(T x, T y) {
    if (y == 0) return 0;
    if (y < 1 && y == T(-1)) return T(0 - wrapping(x));
    return x / y - (x % y != 0 && (x < 1) != (y < 1));
}

template <typename T> __device__ __forceinline__ T integer_fmod(T x, T y) {
    return y == 0 || (y < 1 && y == T(-1)) ? 0 : x % y;
}

template <typename T> __device__ __forceinline__ T integer_remainder(T x, T y) {
    const T rest = integer_fmod(x, y);
    return rest != 0 && (rest < 1) != (y < 1) ? rest + y : rest;
}

template <typename T> __device__ __forceinline__ T integer_power(T x, T y) {
    unsigned long long result = 1;
    for (unsigned long long factor = x, left = y; left; left >>= 1, factor *= factor) {
        if (left & 1) result *= factor;
    }
    return T(result);
}

// A count that is negative, or the type's width or more, shifts every bit out.
template <typename T> __device__ __forceinline__ T left_shift(T x, T y) {
    return wrapping(y) < 8 * sizeof(T) ? T(wrapping(x) << y) : 0;
}

template <typename T> __device__ __forceinline__ T right_shift(T x, T y) {
    return wrapping(y) < 8 * sizeof(T) ? x >> y : (x < 1 && x != 0 ? T(-1) : 0);
}

template <typename T> __device__ __forceinline__ T real_remainder(T x, T y) {
    const T rest = fmod(x, y);
    if (rest == 0) return copysign(T(0), y);
    return (rest < 0) != (y < 0) ? rest + y : rest;
}

// Not floor(x / y): the quotient can round up to a whole number that it has not reached.
template <typename T> __device__ __forceinline__ T real_floor_divide(T x, T y) {
    if (y == 0) return x / y;
    const T rest = fmod(x, y);
    const T near = (x - rest) / y - T(rest != 0 && (rest < 0) != (y < 0));
    if (near == 0) return copysign(T(0), x / y);
    return floor(near) + T(near - floor(near) > T(0.5));
}

template <typename T> __device__ __forceinline__ T logaddexp(T x, T y) {
    return x == y ? x + T(0.6931471805599453) : maximum(x, y) + log1p(exp(-fabs(x - y)));
}

// Values of the narrow types are held in floats, and rounded to their own precision after each operation.
__device__ __forceinline__ float narrow(double x, int digits, int least_exponent, double largest, int overflow_bits) {
    int exponent = 0;
    frexp(x, &exponent);
    const int last_digit = maximum(exponent, least_exponent) - digits;
    const double rounded = ldexp(rint(ldexp(x, -last_digit)), last_digit);
    return fabs(rounded) > largest ? copysignf(__int_as_float(overflow_bits), float(x)) : float(rounded);
}

__device__ __forceinline__ float as_fp16(double x) { return narrow(x, 11, -13, 65504.0, 0x7f800000); }
__device__ __forceinline__ float as_bf16(float x) { return narrow(x, 8, -125, 3.3895313892515355e38, 0x7f800000); }
// Inside an epilogue this is ml_dtypes' cast, which overflows to NaN. Only the final store saturates.
__device__ __forceinline__ float as_fp8(float x) { return narrow(x, 4, -5, 448.0, 0x7fc00000); }

}  // namespace numpy
