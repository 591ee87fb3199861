// As much of the CUDA driver as csrc uses. A module is its PTX text, and a CUfunction is a Function.
#include <span>

#include "../instructions/tensor_map.h"
#include "device.h"
#include "errors.h"

using namespace simulator;

namespace {

Function& function_of(CUfunction handle) { return *reinterpret_cast<Function*>(handle); }

// What both kinds of tensor map have, checked as the driver checks it.
TensorMap describe_tensor(CUtensorMapDataType type, u32 rank, void* data, const cuuint64_t* sizes,
                          const cuuint64_t* strides, u32 box_width, CUtensorMapSwizzle swizzle) {
  require(rank >= 1 && rank <= 5, "the rank is out of range");
  TensorMap map{.data = reinterpret_cast<u64>(data), .rank = u8(rank), .element_bytes = 2};
  if (type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32) map.element_bytes = 4;
  if (type == CU_TENSOR_MAP_DATA_TYPE_UINT8) map.element_bytes = 1;
  map.swizzle_bytes = swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : 16 << swizzle;
  for (u32 axis = 0; axis < rank; ++axis) {
    require(sizes[axis] >= 1 && sizes[axis] <= 1ull << 32, "a size is out of range");
    map.sizes[axis] = sizes[axis];
    map.strides[axis] = axis == 0 ? 0 : strides[axis - 1];
    require(map.strides[axis] % 16 == 0 && map.strides[axis] < 1ull << 40, "a stride is misaligned or too long");
  }
  const u32 row_bytes = box_width * map.element_bytes;
  require(map.data % 16 == 0 && row_bytes % 16 == 0, "the tensor or the box is misaligned");
  require(!map.swizzle_bytes || row_bytes == map.swizzle_bytes, "not simulated: rows shorter than their swizzle");
  return map;
}

u16 box_size(u32 size, u32 most) {
  require(size >= 1 && size <= most, "a box is out of range");
  return size;
}

}  // namespace

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = last_error.c_str();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* ptx) {
  *module = reinterpret_cast<CUmodule>(new string(static_cast<const char*>(ptx)));
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* handle, CUmodule module, const char* entry) {
  *handle = reinterpret_cast<CUfunction>(new Function(reinterpret_cast<const string*>(module), entry));
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  Function& function = function_of(handle);
  return reporting_errors(function.entry(), [&] {
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, "not simulated: this attribute");
    function.allow_dynamic_shared(value);
  });
}

// csrc asks only whether the parameter exists.
CUresult cuFuncGetParamInfo(CUfunction handle, size_t index, size_t*, size_t*) {
  return index < function_of(handle).parameter_count() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** arguments, void**) {
  Function& function = function_of(handle);
  return reporting_errors(function.entry(), [&] {
    require(config->blockDimY == 1 && config->blockDimZ == 1, "not simulated: blocks of several dimensions");
    LaunchShape shape{
        {config->gridDimX, config->gridDimY, config->gridDimZ}, config->blockDimX, config->sharedMemBytes};
    for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
      require(attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, "not simulated: this attribute");
      shape.overlaps = attribute.value.programmaticStreamSerializationAllowed;
    }
    function.launch(shape, arguments);
  });
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return reporting_errors("tensor map", [&] {
    TensorMap map = describe_tensor(type, rank, data, sizes, strides, box[0], swizzle);
    for (u32 axis = 0; axis < rank; ++axis) map.box[axis] = box_size(box[axis], 256);
    std::memcpy(out, &map, sizeof map);
  });
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                 const cuuint64_t* sizes, const cuuint64_t* strides, const int* lower_corner,
                                 const int* upper_corner, cuuint32_t channels, cuuint32_t pixels, const cuuint32_t*,
                                 CUtensorMapInterleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                 CUtensorMapFloatOOBfill) {
  return reporting_errors("tensor map", [&] {
    TensorMap map = describe_tensor(type, rank, data, sizes, strides, channels, swizzle);
    map.im2col = true;
    map.box[0] = box_size(channels, 256);
    map.box[1] = box_size(pixels, 1024);
    for (u32 spatial_axis = 0; spatial_axis + 2 < rank; ++spatial_axis) {
      map.lower_corner[spatial_axis] = lower_corner[spatial_axis];
      map.upper_corner[spatial_axis] = upper_corner[spatial_axis];
    }
    std::memcpy(out, &map, sizeof map);
  });
}
