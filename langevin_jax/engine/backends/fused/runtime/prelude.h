// The scalar operations whose semantics in XLA differ from those of C++.
template <class To, class From> DEVICE To bitcast(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

template <class T> struct Traits;
#define INTEGER_TRAITS(T, U, Wide)                                                             \
  template <> struct Traits<T> {                                                               \
    typedef U Unsigned;                                                                        \
    typedef Wide Wrapping;                                                                     \
    static constexpr bool is_float = false, is_signed = (T)-1 < (T)0;                          \
  };
#define INTEGER_PAIR(bits, Wide)                                                               \
  INTEGER_TRAITS(int##bits, uint##bits, Wide) INTEGER_TRAITS(uint##bits, uint##bits, Wide)
INTEGER_PAIR(8, uint32) INTEGER_PAIR(16, uint32) INTEGER_PAIR(32, uint32) INTEGER_PAIR(64, uint64)
INTEGER_TRAITS(bool, bool, uint32)
#define FLOAT_TRAITS(T)                                                                        \
  template <> struct Traits<T> {                                                               \
    typedef T Wrapping;                                                                        \
    static constexpr bool is_float = true, is_signed = true;                                   \
  };
FLOAT_TRAITS(float) FLOAT_TRAITS(double)

// Integers wrap around.
#define WRAP(x) ((typename Traits<T>::Wrapping)(x))
template <class T> DEVICE T add(T a, T b) { return (T)(WRAP(a) + WRAP(b)); }
template <class T> DEVICE T subtract(T a, T b) { return (T)(WRAP(a) - WRAP(b)); }
template <class T> DEVICE T multiply(T a, T b) { return (T)(WRAP(a) * WRAP(b)); }
template <class T> DEVICE T negate(T a) { return (T)-WRAP(a); }
template <class T> DEVICE T complement(T a) { return (T)~a; }
DEVICE bool complement(bool a) { return !a; }
template <class T> DEVICE T sign(T a) { return a > 0 ? (T)1 : a < 0 ? (T)-1 : a; }

template <class T> DEVICE T absolute(T a) {
  if constexpr (Traits<T>::is_float) return fabs(a);
  else return a < 0 ? negate(a) : a;
}

// Integer division by 0 or -1 does not trap.
template <class T> DEVICE T divide(T a, T b) {
  if constexpr (Traits<T>::is_float) return a / b;
  else return b == 0 ? (T)-1 : Traits<T>::is_signed && b == (T)-1 ? negate(a) : (T)(a / b);
}

template <class T> DEVICE T truncated_remainder(T a, T b) {
  if constexpr (Traits<T>::is_float) return fmod(a, b);
  else return b == 0 ? a : Traits<T>::is_signed && b == (T)-1 ? (T)0 : (T)(a % b);
}

// NaN propagates.
template <class T> DEVICE T maximum(T a, T b) {
  if constexpr (Traits<T>::is_float) return a != a || b != b ? a + b : fmax(a, b);
  else return a > b ? a : b;
}

template <class T> DEVICE T minimum(T a, T b) {
  if constexpr (Traits<T>::is_float) return a != a || b != b ? a + b : fmin(a, b);
  else return a < b ? a : b;
}

#if __CUDA_ARCH__ >= 800
DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

// A shift by the width or more moves all bits out.
#define UNSIGNED(x) ((typename Traits<T>::Unsigned)(x))
template <class T> DEVICE T shift_left(T a, T b) {
  return UNSIGNED(b) < 8 * sizeof a ? (T)(WRAP(a) << b) : (T)0;
}

template <class T> DEVICE T shift_right_logical(T a, T b) {
  return UNSIGNED(b) < 8 * sizeof a ? (T)(UNSIGNED(a) >> b) : (T)0;
}

template <class T> DEVICE T shift_right_arithmetic(T a, T b) {
  const T fill = (UNSIGNED(a) >> (8 * sizeof a - 1)) ? (T)-1 : (T)0;
  return shift_right_logical((T)(a ^ fill), b) ^ fill;
}

// A float converts to an integer with saturation, and NaN converts to 0.
template <class T, class From> DEVICE T convert(From value) {
  if constexpr (Traits<From>::is_float && !Traits<T>::is_float && (T)2 != (T)1) {
    const T high = (T)(UNSIGNED(-1) >> Traits<T>::is_signed), low = (T)~high;
    return value != value ? (T)0 : value >= (From)high ? high : value <= (From)low ? low : (T)value;
  } else {
    return (T)value;
  }
}

// An integer whose order is IEEE 754's total order, from -NaN to +NaN.
template <class T> DEVICE T get_order_key(T a) { return a; }
DEVICE int32 get_order_key(float a) {
  const int32 bits = bitcast<int32>(a);
  return bits < 0 ? bits ^ 0x7fffffff : bits;
}

DEVICE int64 get_order_key(double a) {
  const int64 bits = bitcast<int64>(a);
  return bits < 0 ? bits ^ 0x7fffffffffffffff : bits;
}

#ifndef __CUDACC__
DEVICE int __popcll(uint64 a) { return __builtin_popcountll(a); }
DEVICE int __clzll(uint64 a) { return a ? __builtin_clzll(a) : 64; }
DEVICE int64 __mul64hi(int64 a, int64 b) { return (__int128)a * b >> 64; }
DEVICE uint64 __umul64hi(uint64 a, uint64 b) { return (unsigned __int128)a * b >> 64; }
#endif

template <class T> DEVICE T count_set_bits(T a) { return (T)__popcll(UNSIGNED(a)); }
template <class T> DEVICE T count_leading_zeros(T a) {
  return (T)(__clzll(UNSIGNED(a)) - (64 - 8 * sizeof a));
}

// The upper half of the full product.
template <class T> DEVICE T multiply_high(T a, T b) {
  if constexpr (sizeof a < 8) return (T)((uint64)a * (uint64)b >> 8 * sizeof a);
  else if constexpr (Traits<T>::is_signed) return __mul64hi(a, b);
  else return __umul64hi(a, b);
}

// Rounds to nearest even. The narrower format has no subnormal numbers.
template <class T> DEVICE T reduce_precision(T a, int exponent_bits, int mantissa_bits) {
  typedef decltype(get_order_key(a)) Bits;
  constexpr int mantissa_width = sizeof a == 8 ? 52 : 23;
  constexpr int exponent_width = 8 * sizeof a - 1 - mantissa_width;
  if (a != a) return a;
  Bits bits = bitcast<Bits>(fabs(a));
  if (mantissa_bits < mantissa_width) {
    const Bits unit = (Bits)1 << (mantissa_width - mantissa_bits);
    bits = (bits + (unit / 2 - 1) + ((bits & unit) != 0)) & -unit;
  }
  if (exponent_bits < exponent_width) {
    const int bias = (1 << (exponent_width - 1)) - 1, limit = (1 << (exponent_bits - 1)) - 1;
    const int exponent = (int)(bits >> mantissa_width) - bias;
    if (exponent > limit) bits = (Bits)(2 * bias + 1) << mantissa_width;
    else if (exponent <= -limit) bits = 0;
  }
  return copysign(bitcast<T>(bits), a);
}
