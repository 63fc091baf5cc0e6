// The special functions that the C++ standard library lacks.
#define PI ((T)3.14159265358979323846)
#define IS_DOUBLE (sizeof(T) == 8)
#define EPSILON ((T)(IS_DOUBLE ? 0x1p-53 : 0x1p-24))
#define MAX_ITERATIONS 100000
template <class T> DEVICE T get_infinity() { return (T)bitcast<float>(0x7f800000); }
template <class T> DEVICE T get_nan() { return (T)bitcast<float>(0x7fc00000); }

// Horner's rule, with the constant term first.
template <class T> DEVICE T evaluate_polynomial(T, double constant) { return (T)constant; }
template <class T, class... Rest> DEVICE T evaluate_polynomial(T x, double constant, Rest... rest) {
  return (T)constant + x * evaluate_polynomial(x, rest...);
}

// Reflection to x > 0, the recurrence up to a threshold, and then the asymptotic series.
template <class T> DEVICE T digamma(T x) {
  if (x == 0) return -1 / x;
  T sum = 0;
  if (x < 0) {
    const T fraction = x - rint(x);
    sum = fraction == 0 ? get_nan<T>() : -PI / tan(PI * fraction);
    x = 1 - x;
  }
  UNROLL(1)
  for (; x < (IS_DOUBLE ? 10 : 6); x += 1) sum -= 1 / x;
  const T inverse = 1 / x, square = inverse * inverse;
  const T series = IS_DOUBLE ? evaluate_polynomial(square, 1. / 12, -1. / 120, 1. / 252, -1. / 240,
                                                   1. / 132, -691. / 32760, 1. / 12)
                             : evaluate_polynomial(square, 1. / 12, -1. / 120, 1. / 252);
  return sum + log(x) - inverse / 2 - square * series;
}

// Both reduce the argument exactly, so their zeros are exact.
template <class T> DEVICE T sin_pi(T x) {
  const T reduced = x - 2 * rint(x / 2);
  return sin(PI * (fabs(reduced) > (T)0.5 ? sign(reduced) - reduced : reduced));
}

template <class T> DEVICE T cos_pi(T x) { return sin(PI * ((T)0.5 - fabs(x - 2 * rint(x / 2)))); }

template <class T> DEVICE T exp2_minus_one(T x) {
  return fabs(x) < 1 ? expm1(x * (T)0.69314718055994530942) : exp2(x) - 1;
}

#ifdef __CUDACC__
DEVICE float invert_erf(float y) { return erfinvf(y); }
DEVICE double invert_erf(double y) { return erfinv(y); }
#else
// Newton's method on log(erfc(x)), which is concave, from an upper bound on the root.
template <class T> DEVICE T invert_erf(T y) {
  const double magnitude = fabs(y), target = log1p(-magnitude);
  if (!(magnitude < 1)) return magnitude == 1 ? y * get_infinity<T>() : get_nan<T>();
  double x = fmin(sqrt(-target), -target);
  for (int iteration = 0; iteration < 8; ++iteration) {
    const double logarithm = x < 1 ? log1p(-erf(x)) : log(erfc(x));
    x += (logarithm - target) * exp(logarithm + x * x) * (sqrt(M_PI) / 2);
  }
  return copysign(x, y);
}
#endif

// exp(-|x|) I_order(x) for order 0 or 1, from the power series or the asymptotic series.
template <int order, class T> DEVICE T scaled_bessel_i(T x) {
  const T magnitude = fabs(x);
  const bool is_small = magnitude < (IS_DOUBLE ? 20 : 10);
  T sum = 1, term = 1;
  UNROLL(1)
  for (T k = 1; fabs(term) > EPSILON * sum; k += 1) {
    term *= is_small ? x * x / (4 * k * (k + order))
                     : ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * magnitude);
    sum += term;
  }
  if (is_small) return sum * exp(-magnitude) * (order ? x / 2 : 1);
  return sum * (order ? sign(x) : 1) / (sqrt(2 * PI) * sqrt(magnitude));
}

// The Hurwitz zeta function for s > 1 and q > 0, by the Euler-Maclaurin formula.
template <class T> DEVICE T sum_zeta_series(T s, T q) {
  T sum = 0;
  UNROLL(1)
  for (int k = 0; k < 10; ++k, q += 1) sum += pow(q, -s);
  // B(2k) / (2k)!, for the Bernoulli numbers B.
  const double coefficients[] = {1. / 12,          -1. / 720,
                                 1. / 30240,       -1. / 1209600,
                                 1. / 47900160,    -691. / 1307674368000,
                                 1. / 74724249600, -3617. / 10670622842880000};
  T factor = pow(q, -s);
  sum += pow(q, 1 - s) / (s - 1) + factor / 2;
  if (factor == 0) return sum;
  UNROLL(8)
  for (int k = 0; k < 8; ++k) {
    factor *= (s + 2 * k) / q;
    sum += (T)coefficients[k] * factor;
    factor *= (s + 2 * k + 1) / q;
  }
  return sum;
}

template <class T> DEVICE T zeta(T s, T q) {
  if (s == 1) return get_infinity<T>();
  const bool is_even = fmod(s, (T)2) == 0;
  const T fraction = q - floor(q), parity = is_even ? 1 : -1;
  if (q <= 0 && q == floor(q)) return is_even ? get_infinity<T>() : get_nan<T>();
  if (!(s > 1) || q != q || (q <= 0 && s != floor(s))) return get_nan<T>();
  // For q < 0, the terms with a negative base are a difference of two series.
  T sum = 0;
  UNROLL(1)
  for (int part = 0; part < (q > 0 ? 1 : 3); ++part) {
    const T start = q > 0 ? q : part == 0 ? fraction : part == 1 ? 1 - fraction : 1 - q;
    sum += (part == 0 ? 1 : part == 1 ? parity : -parity) * sum_zeta_series(s, start);
  }
  return sum;
}

template <class T> DEVICE T polygamma(T order, T x) {
  if (order == 0) return digamma(x);
  if (order < 0 || order != floor(order)) return get_nan<T>();
  return (fmod(order, (T)2) == 0 ? -1 : 1) * tgamma(order + 1) * zeta(order + 1, x);
}

// The regularised incomplete gamma functions P(a, x) and Q(a, x), and dP/da.
template <class T> struct IncompleteGamma { T lower, upper, derivative; };

template <class T> DEVICE IncompleteGamma<T> incomplete_gamma(T a, T x) {
  const T infinity = get_infinity<T>(), nan = get_nan<T>();
  if (!(a >= 0 && x >= 0) || (a == x && (a == 0 || a == infinity))) return {nan, nan, nan};
  if (a == 0) return {1, 0, nan};
  if (x == 0 || a == infinity) return {0, 1, 0};
  if (x == infinity) return {1, 0, 0};
  const T scale = exp(a * log(x) - x - lgamma(a)), log_derivative = log(x) - digamma(a);
  if (x < a + 1) {  // The power series of P.
    T term = 1 / a, slope = -1 / a, sum = term, derivative = term * slope;
    UNROLL(1)
    for (int k = 1; k < MAX_ITERATIONS && term > EPSILON * sum; ++k) {
      term *= x / (a + k), slope -= 1 / (a + k);
      sum += term, derivative += term * slope;
    }
    return {scale * sum, 1 - scale * sum, scale * (derivative + sum * log_derivative)};
  }
  // Lentz's method on the continued fraction of Q. A slope is a logarithmic derivative in a.
  T b = x + 1 - a, c = infinity, d = 1 / b, c_slope = 0, d_slope = d, fraction = d, slope = d;
  UNROLL(1)
  for (int k = 1; k < MAX_ITERATIONS; ++k) {
    const T numerator = k * (a - k), next_d = 1 / ((b += 2) + numerator * d);
    const T next_c = b + numerator / c;
    d_slope = (1 - d * (k + numerator * d_slope)) * next_d;
    c_slope = ((k - numerator * c_slope) / c - 1) / next_c;
    c = next_c, d = next_d;
    fraction *= c * d, slope += c_slope + d_slope;
    if (fabs(c * d - 1) <= 4 * EPSILON && fabs(c_slope + d_slope) <= 4 * EPSILON * fabs(slope)) break;
  }
  return {1 - scale * fraction, scale * fraction, -scale * fraction * (slope + log_derivative)};
}

// The regularised incomplete beta function, by Lentz's method on its continued fraction.
template <class T> DEVICE T incomplete_beta(T a, T b, T x) {
  const bool is_mass_at_zero = a == 0 || b == get_infinity<T>();
  const bool is_mass_at_one = b == 0 || a == get_infinity<T>();
  if (!(a >= 0 && b >= 0 && x >= 0 && x <= 1) || (is_mass_at_zero && is_mass_at_one))
    return get_nan<T>();
  if (x == 0 || x == 1) return x;
  if (is_mass_at_zero || is_mass_at_one) return is_mass_at_zero;
  const T scale = exp(a * log(x) + b * log1p(-x) + lgamma(a + b) - lgamma(a) - lgamma(b));
  const bool is_reflected = x > (a + 1) / (a + b + 2);
  const T p = is_reflected ? b : a, q = is_reflected ? a : b, y = is_reflected ? 1 - x : x;
  T c = get_infinity<T>(), d = 1, fraction = 1, previous_change = 1;
  UNROLL(1)
  for (int k = 1; k < MAX_ITERATIONS; ++k) {
    const T m = k / 2;
    const T numerator = y * (k % 2 ? -(p + m) * (p + q + m) : m * (q - m)) / ((p + (k - 1)) * (p + k));
    d = 1 / (1 + numerator * d), c = 1 + numerator / c;
    fraction *= c * d;
    const T change = fabs(c * d - 1);
    if (!(change + previous_change > 4 * EPSILON)) break;
    previous_change = change;
  }
  return is_reflected ? 1 - scale * fraction / p : scale * fraction / p;
}
