// What most CPU kernels include, of the headers that are not Stoker's.

#if defined(STOKER_AVX512) || defined(STOKER_AVX2)
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>
