"""Asks a physical device what it has, and decides what to use."""

import os
from ctypes import byref
from typing import TypeVar

from anygpu._backends.vulkan import _bindings as vk
from anygpu._backends.vulkan._interface import Dialect
from anygpu._backends.vulkan._loader import (
    VULKAN_1_1,
    VULKAN_1_2,
    VULKAN_1_3,
    chain,
    enumerated,
    instance,
)
from anygpu._backends.vulkan._spirv import Mode
from anygpu._runtime.backend import Capabilities, Kind
from anygpu.lang._ir import Type
from anygpu.lang._target import MAX_BUFFERS, Target

# Bind by descriptors; assume the least room for push constants; use nothing beyond Vulkan 1.1.
OPTIONS = frozenset({"descriptors", "small-push", "no-extensions"})

_Structure = TypeVar("_Structure", bound=vk.Extensible)

# The extension that brings each structure, and the version that made it part of the core.
_NEVER = 1 << 32
_ORIGINS: dict[type, tuple[str, int]] = {
    vk.PhysicalDevice8BitStorageFeatures: ("VK_KHR_8bit_storage", VULKAN_1_2),
    vk.PhysicalDevice16BitStorageFeatures: ("VK_KHR_16bit_storage", VULKAN_1_1),
    vk.PhysicalDeviceBufferDeviceAddressFeatures: ("VK_KHR_buffer_device_address", VULKAN_1_2),
    vk.PhysicalDeviceCooperativeMatrixFeaturesKHR: ("VK_KHR_cooperative_matrix", _NEVER),
    vk.PhysicalDeviceDriverProperties: ("VK_KHR_driver_properties", VULKAN_1_2),
    vk.PhysicalDeviceFloatControlsProperties: ("VK_KHR_shader_float_controls", VULKAN_1_2),
    vk.PhysicalDeviceMaintenance3Properties: ("VK_KHR_maintenance3", VULKAN_1_1),
    vk.PhysicalDeviceMaintenance4Properties: ("VK_KHR_maintenance4", VULKAN_1_3),
    vk.PhysicalDeviceMemoryBudgetPropertiesEXT: ("VK_EXT_memory_budget", _NEVER),
    vk.PhysicalDeviceShaderCoreProperties2AMD: ("VK_AMD_shader_core_properties2", _NEVER),
    vk.PhysicalDeviceShaderFloat16Int8Features: ("VK_KHR_shader_float16_int8", VULKAN_1_2),
    vk.PhysicalDeviceShaderIntegerDotProductFeatures: (
        "VK_KHR_shader_integer_dot_product",
        VULKAN_1_3,
    ),
    vk.PhysicalDeviceShaderIntegerDotProductProperties: (
        "VK_KHR_shader_integer_dot_product",
        VULKAN_1_3,
    ),
    vk.PhysicalDeviceShaderSMBuiltinsPropertiesNV: ("VK_NV_shader_sm_builtins", _NEVER),
    vk.PhysicalDeviceSubgroupProperties: ("", VULKAN_1_1),
    vk.PhysicalDeviceSubgroupSizeControlFeatures: ("VK_EXT_subgroup_size_control", VULKAN_1_3),
    vk.PhysicalDeviceSubgroupSizeControlProperties: ("VK_EXT_subgroup_size_control", VULKAN_1_3),
    vk.PhysicalDeviceVulkanMemoryModelFeatures: ("VK_KHR_vulkan_memory_model", VULKAN_1_2),
}
_KINDS = {
    vk.PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: Kind.DISCRETE,
    vk.PHYSICAL_DEVICE_TYPE_CPU: Kind.SOFTWARE,
}
_SUBGROUP_OPERATIONS = (
    vk.SUBGROUP_FEATURE_BASIC_BIT
    | vk.SUBGROUP_FEATURE_ARITHMETIC_BIT
    | vk.SUBGROUP_FEATURE_SHUFFLE_BIT
)
_ORDINARY_MEMORY = (
    vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT
    | vk.MEMORY_PROPERTY_HOST_VISIBLE_BIT
    | vk.MEMORY_PROPERTY_HOST_COHERENT_BIT
    | vk.MEMORY_PROPERTY_HOST_CACHED_BIT
)


class Survey:
    """What identifies and ranks a device. Asking for this is safe on any version of Vulkan."""

    def __init__(self, handle: int, use_extensions: bool = True) -> None:
        self.handle = handle
        self.api = api = instance().api
        self.properties = vk.PhysicalDeviceProperties()
        api.vkGetPhysicalDeviceProperties(handle, byref(self.properties))
        self.limits = self.properties.limits
        self.name: str = self.properties.deviceName.decode(errors="replace")
        self.kind = _KINDS.get(self.properties.deviceType, Kind.INTEGRATED)
        self.version: int = min(self.properties.apiVersion, instance().version)
        offered = enumerated(
            api.vkEnumerateDeviceExtensionProperties, vk.ExtensionProperties, handle, None
        )
        self.offered: set[str] = {extension.extensionName.decode() for extension in offered}

        driver = self.query_properties(vk.PhysicalDeviceDriverProperties)
        name = (driver.driverName + b" " + driver.driverInfo).decode(errors="replace").strip()
        self.driver: str = name or f"driver {self.properties.driverVersion:#x}"
        self.layered = driver.driverID in (vk.DRIVER_ID_MESA_DOZEN, vk.DRIVER_ID_MOLTENVK)
        self.is_subset = "VK_KHR_portability_subset" in self.offered
        if not use_extensions:
            self.version, self.offered = VULKAN_1_1, set()

        families = enumerated(
            api.vkGetPhysicalDeviceQueueFamilyProperties, vk.QueueFamilyProperties, handle
        )
        # A queue without graphics is not held up by the desktop's drawing.
        ranked = sorted(
            (not family.timestampValidBits, family.queueFlags & vk.QUEUE_GRAPHICS_BIT, index)
            for index, family in enumerate(families)
            if family.queueFlags & vk.QUEUE_COMPUTE_BIT
        )
        self.queue_family: int = ranked[0][-1] if ranked else -1
        self.timestamp_bits: int = families[self.queue_family].timestampValidBits if ranked else 0

    def refusal(self) -> str | None:
        """Why the device cannot be used, if it cannot."""
        limits = self.limits
        buffers = min(
            limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers
        )
        if self.version < VULKAN_1_1:
            return "has only Vulkan 1.0, and 1.1 is needed"
        if self.queue_family < 0:
            return "has no compute queue"
        if buffers < MAX_BUFFERS:
            return f"binds {buffers} storage buffers, and {MAX_BUFFERS} are needed"
        return None

    def has(self, structure: type) -> bool:
        extension, core = _ORIGINS[structure]
        return self.version >= core or extension in self.offered

    def query_properties(self, structure: type[_Structure]) -> _Structure:
        """The filled structure, or zeros if the device does not know it."""
        found = structure()
        if self.has(structure) and self.version >= VULKAN_1_1:
            head = vk.PhysicalDeviceProperties2(pNext=chain([found]))
            self.api.vkGetPhysicalDeviceProperties2(self.handle, byref(head))
        return found


class Plan:
    """The features to enable on a device, and what they add up to."""

    def __init__(self, survey: Survey, options: frozenset[str]) -> None:
        self.survey = survey
        self.extensions = {"VK_KHR_portability_subset"} if survey.is_subset else set()
        self.features: list[vk.Extensible] = []
        limits = survey.limits

        offered = vk.PhysicalDeviceFeatures()
        survey.api.vkGetPhysicalDeviceFeatures(survey.handle, byref(offered))
        self.core_features = vk.PhysicalDeviceFeatures(
            shaderInt64=offered.shaderInt64, shaderFloat64=offered.shaderFloat64
        )
        addresses = (
            "descriptors" not in options
            and bool(offered.shaderInt64)
            and self._enable(vk.PhysicalDeviceBufferDeviceAddressFeatures, "bufferDeviceAddress")
        )
        self.dialect = Dialect(
            addresses=addresses,
            push_bytes=128 if "small-push" in options else min(limits.maxPushConstantsSize, 256),
            memory_model=self._enable(
                vk.PhysicalDeviceVulkanMemoryModelFeatures,
                "vulkanMemoryModel",
                "vulkanMemoryModelDeviceScope",
            ),
            float16=self._enable(vk.PhysicalDeviceShaderFloat16Int8Features, "shaderFloat16"),
            float_modes=self._float_modes(),
            # Metal may write a whole vector to change one component, racing with its neighbours.
            vector_shared=not survey.is_subset,
        )

        control = survey.query_properties(vk.PhysicalDeviceSubgroupSizeControlProperties)
        self.pins_subgroups = bool(control.requiredSubgroupSizeStages & vk.SHADER_STAGE_COMPUTE_BIT)
        subgroup_size = self._subgroup_size(control)
        workgroup = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
        if subgroup_size and self.pins_subgroups:
            workgroup = min(workgroup, subgroup_size * control.maxComputeWorkgroupSubgroups)
        target = Target(
            max_workgroup=workgroup,
            shared_bytes=limits.maxComputeSharedMemorySize,
            subgroup_size=subgroup_size,
            narrow=self._narrow_types(),
            int64=bool(offered.shaderInt64),
            float64=bool(offered.shaderFloat64),
            int8_dot=self._int8_dot(),
            matrix=self._matrix_shape() if subgroup_size else None,
            binding_alignment=1 if addresses else 256,
        )

        memory_bytes = self._survey_memory()
        max_allocation = self._max_allocation()
        max_binding = max_allocation if addresses else limits.maxStorageBufferRange & ~255
        groups = limits.maxComputeWorkGroupCount
        self.capabilities = Capabilities(
            target=target,
            memory_bytes=memory_bytes,
            max_allocation=max_allocation,
            max_binding=min(max_binding, max_allocation),
            # A group's index is an I32.
            max_groups=(min(groups[0], 2**31 - 1), min(groups[1], 65535), min(groups[2], 65535)),
            compute_units=self._compute_units(),
        )

    def _use(self, structure: type) -> None:
        extension, core = _ORIGINS[structure]
        if self.survey.version < core:
            self.extensions.add(extension)

    def _enable(self, structure: type[vk.Extensible], *names: str) -> bool:
        """Turn on these features if the device has them all."""
        survey, found = self.survey, structure()
        if survey.has(structure):
            head = vk.PhysicalDeviceFeatures2(pNext=chain([found]))
            survey.api.vkGetPhysicalDeviceFeatures2(survey.handle, byref(head))
        if not all(getattr(found, name) for name in names):
            return False
        self._use(structure)
        self.features.append(structure(**dict.fromkeys(names, True)))
        return True

    def _float_modes(self) -> tuple[tuple[int, int], ...]:
        controls = self.survey.query_properties(vk.PhysicalDeviceFloatControlsProperties)
        modes = [
            (Mode.SIGNED_ZERO_INF_NAN_PRESERVE, width)
            for width in (16, 32, 64)
            if getattr(controls, f"shaderSignedZeroInfNanPreserveFloat{width}")
        ]
        # Halves must round to nearest and keep subnormals, which quantised weights' scales often
        # are. The same modes on 32 bits can be slow, so go without where all widths must agree.
        widths_with_halves = {
            vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL: (16,),
            vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY: (16, 64),
        }
        for mode, name, independence in (
            (Mode.ROUNDING_MODE_RTE, "RoundingModeRTE", controls.roundingModeIndependence),
            (Mode.DENORM_PRESERVE, "DenormPreserve", controls.denormBehaviorIndependence),
        ):
            modes += [
                (mode, width)
                for width in widths_with_halves.get(independence, ())
                if getattr(controls, f"shader{name}Float{width}")
            ]
        if modes:
            self._use(vk.PhysicalDeviceFloatControlsProperties)
        return tuple(modes)

    def _subgroup_size(self, control: vk.PhysicalDeviceSubgroupSizeControlProperties) -> int:
        subgroups = self.survey.query_properties(vk.PhysicalDeviceSubgroupProperties)
        usable = (
            subgroups.supportedStages & vk.SHADER_STAGE_COMPUTE_BIT
            and subgroups.supportedOperations & _SUBGROUP_OPERATIONS == _SUBGROUP_OPERATIONS
            and (self.pins_subgroups or control.minSubgroupSize == control.maxSubgroupSize)
            and self._enable(
                vk.PhysicalDeviceSubgroupSizeControlFeatures,
                "subgroupSizeControl",
                "computeFullSubgroups",
            )
        )
        return int(min(max(32, control.minSubgroupSize), control.maxSubgroupSize)) if usable else 0

    def _narrow_types(self) -> frozenset[Type]:
        narrow = set()
        if self._enable(vk.PhysicalDevice8BitStorageFeatures, "storageBuffer8BitAccess"):
            narrow.add(Type.U8)
        if self._enable(vk.PhysicalDevice16BitStorageFeatures, "storageBuffer16BitAccess"):
            narrow |= {Type.U16, Type.F16}
        return frozenset(narrow)

    def _int8_dot(self) -> bool:
        products = self.survey.query_properties(vk.PhysicalDeviceShaderIntegerDotProductProperties)
        accelerated = products.integerDotProduct4x8BitPackedSignedAccelerated
        # Software devices exist to test on, so they take the path that real ones do.
        return bool(accelerated or self.survey.kind is Kind.SOFTWARE) and self._enable(
            vk.PhysicalDeviceShaderIntegerDotProductFeatures, "shaderIntegerDotProduct"
        )

    def _matrix_shape(self) -> tuple[int, int, int] | None:
        survey, features = self.survey, vk.PhysicalDeviceCooperativeMatrixFeaturesKHR
        if not (survey.has(features) and self.dialect.float16 and self.dialect.memory_model):
            return None
        products = enumerated(
            survey.api.vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR,
            vk.CooperativeMatrixPropertiesKHR,
            survey.handle,
        )
        shapes: list[tuple[int, int, int]] = [
            (product.MSize, product.NSize, product.KSize)
            for product in products
            if product.AType == product.BType == vk.COMPONENT_TYPE_FLOAT16_KHR
            and product.CType == product.ResultType == vk.COMPONENT_TYPE_FLOAT32_KHR
            and product.scope == vk.SCOPE_SUBGROUP_KHR
            and not product.saturatingAccumulation
        ]
        if not (shapes and self._enable(features, "cooperativeMatrix")):
            return None
        return min(shapes, key=lambda shape: sum(abs(side - 16) for side in shape))

    def _survey_memory(self) -> int:
        """Lists the memory types, picks the heap for arrays, and returns what is free in it."""
        survey = self.survey
        budget = vk.PhysicalDeviceMemoryBudgetPropertiesEXT()
        has_budget = survey.has(type(budget))
        head = vk.PhysicalDeviceMemoryProperties2(pNext=chain([budget] if has_budget else []))
        survey.api.vkGetPhysicalDeviceMemoryProperties2(survey.handle, byref(head))
        memory = head.memoryProperties
        self.memory_types: dict[int, tuple[int, int]] = {  # the flags and heap of each
            index: (kind.propertyFlags, kind.heapIndex)
            for index, kind in enumerate(memory.memoryTypes[: memory.memoryTypeCount])
            if not kind.propertyFlags & ~_ORDINARY_MEMORY
        }
        # A card also lists the small window through which the host sees it as a local heap.
        self.heap_bytes, self.heap = max(
            (int(memory.memoryHeaps[heap].size), heap)
            for flags, heap in self.memory_types.values()
            if flags & vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT
        )
        if not has_budget:
            return self.heap_bytes
        return max(0, int(budget.heapBudget[self.heap] - budget.heapUsage[self.heap]))

    def _max_allocation(self) -> int:
        query = self.survey.query_properties
        sizes = (
            self.heap_bytes,
            query(vk.PhysicalDeviceMaintenance3Properties).maxMemoryAllocationSize,
            query(vk.PhysicalDeviceMaintenance4Properties).maxBufferSize,
        )
        return int(min(filter(None, sizes))) & ~255

    def _compute_units(self) -> int:
        query = self.survey.query_properties
        estimates = {Kind.DISCRETE: 32, Kind.SOFTWARE: os.cpu_count() or 1}
        return int(
            query(vk.PhysicalDeviceShaderSMBuiltinsPropertiesNV).shaderSMCount
            or query(vk.PhysicalDeviceShaderCoreProperties2AMD).activeComputeUnitCount
            or estimates.get(self.survey.kind, 8)
        )
