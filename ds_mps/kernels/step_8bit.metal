// One optimizer step on moments that are stored as 8-bit codes. A block of 256 codes shares one scale, its
// largest magnitude, so no code can be written until the whole block's new moments are known.
//
// The kernel therefore runs twice over the same arithmetic: first to measure, then to apply. That reads
// everything twice, but needs no barrier and no float32 copy of the moments. LANES threads share a block,
// each taking every LANES-th element, so neighbouring threads read neighbouring memory.
#include <metal_stdlib>
using namespace metal;

#define BLOCK 256
#define LANES 16

#define ADAM 0
#define ADEMAMIX 1
#define LION 2
#define MOMENTUM 3
#define RMSPROP 4
#define ADAGRAD 5

// A NaN wins, as it does in torch's amax.
inline float larger_size(float largest, float value) {
  return fabs(value) > largest || isnan(value) ? fabs(value) : largest;
}

// The position of the nearest of a map's 256 ascending values. A tie goes to the lower one.
inline uchar nearest_code(device const float* map, float value, float scale) {
  float scaled = value / fmax(scale, FLT_MIN);
  int code = 0;
  for (int stride = 128; stride > 0; stride /= 2) {
    int above = code + stride;
    code = scaled > 0.5f * (map[above - 1] + map[above]) ? above : code;
  }
  return uchar(code);
}

// Of the three moments, only the first `moments` are touched. `lane_sizes` has a row for each of those.
kernel void step_8bit(
    device VALUE_T* param,
    device const VALUE_T* grad,
    device uchar* codes1,
    device const float* scales1,
    device const float* map1,
    device uchar* codes2,
    device const float* scales2,
    device const float* map2,
    device uchar* codes3,
    device const float* scales3,
    device const float* map3,
    device float* lane_sizes,
    constant long& count,
    constant long& moments,
    constant long& apply,
    constant long& rule,
    constant float& lr,
    constant float& keep1,
    constant float& take1,
    constant float& keep2,
    constant float& take2,
    constant float& keep3,
    constant float& take3,
    constant float& alpha,
    constant float& eps,
    constant float& correction1,
    constant float& correction2,
    constant float& weight_decay,
    constant float& decay_factor,
    constant float& grad_scale,
    uint id [[thread_position_in_grid]]) {
  long block = long(id / LANES);
  long row = (count + BLOCK - 1) / BLOCK * LANES;
  long end = (block + 1) * BLOCK < count ? (block + 1) * BLOCK : count;

  float sizes[3] = {0.0f, 0.0f, 0.0f};
  for (long moment = 0; apply != 0 && moment < moments; moment++) {
    for (long lane = block * LANES; lane < (block + 1) * LANES; lane++) {
      sizes[moment] = larger_size(sizes[moment], lane_sizes[moment * row + lane]);
    }
  }

  for (long i = block * BLOCK + long(id % LANES); i < end; i += LANES) {
    float weight = float(param[i]);
    float g = float(grad[i]) * grad_scale;
    if (rule >= MOMENTUM) {
      g += weight_decay * weight;
    }
    float first = map1[codes1[i]] * scales1[block];
    float second = moments > 1 ? keep2 * (map2[codes2[i]] * scales2[block]) + take2 * g * g : 0.0f;
    float third = moments > 2 ? keep3 * (map3[codes3[i]] * scales3[block]) + take3 * g : 0.0f;

    float update = 0.0f;
    if (rule == LION) {
      float blend = keep1 * first + take1 * g;
      update = blend > 0.0f ? 1.0f : (blend < 0.0f ? -1.0f : 0.0f);
      first = keep2 * first + take2 * g;
    } else if (rule == RMSPROP || rule == ADAGRAD) {
      first = keep1 * first + take1 * g * g;
      update = g / (sqrt(first) + eps);
    } else {
      first = keep1 * first + take1 * g;
      update = rule == MOMENTUM
                   ? first
                   : (first / correction1 + alpha * third) / (sqrt(second) / correction2 + eps);
    }

    if (apply == 0) {
      sizes[0] = larger_size(sizes[0], first);
      sizes[1] = larger_size(sizes[1], second);
      sizes[2] = larger_size(sizes[2], third);
      continue;
    }
    param[i] = VALUE_T((rule >= MOMENTUM ? weight : weight * decay_factor) - lr * update);
    codes1[i] = nearest_code(map1, first, sizes[0]);
    if (moments > 1) {
      codes2[i] = nearest_code(map2, second, sizes[1]);
    }
    if (moments > 2) {
      codes3[i] = nearest_code(map3, third, sizes[2]);
    }
  }

  for (long moment = 0; apply == 0 && moment < moments; moment++) {
    lane_sizes[moment * row + long(id)] = sizes[moment];
  }
}
