// Holds a field of a kernel's `Args` to the offset, size and kind that its launcher declares in Python.
#pragma once

namespace moe {

template <class T>
inline constexpr char kKindOf = '-';
template <class T>
inline constexpr char kKindOf<T*> = 'P';
template <>
inline constexpr char kKindOf<float> = 'f';
template <>
inline constexpr char kKindOf<double> = 'd';

}  // namespace moe

// NVRTC has no constant `offsetof`. This is the built-in that nvcc makes one of.
#define MOE_ARGUMENT(field, offset, size, kind)                                             \
  static_assert(__INTADDR__(&((Args*)0)->field) == offset && sizeof(Args::field) == size && \
                    kKindOf<decltype(Args::field)> == kind,                                 \
                "Python declares " #field " differently")
