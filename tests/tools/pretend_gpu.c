/* A Vulkan driver that is Mesa's software one (the file DRIVER), but calls its device a discrete GPU. It lets tests
   reach the code for real GPUs, and for hosts that have both kinds. */
#include <dlfcn.h>
#include <string.h>
#include <vulkan/vk_icd.h>

static PFN_vkGetPhysicalDeviceProperties real_properties;
static PFN_vkGetPhysicalDeviceProperties2 real_properties2;

static void *real(const char *name) { return dlsym(dlopen(DRIVER, RTLD_NOW), name); }

static void disguise(VkPhysicalDeviceProperties *properties) {
    properties->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    strcpy(properties->deviceName, "Pretend GPU");
}

static void properties(VkPhysicalDevice device, VkPhysicalDeviceProperties *out) {
    real_properties(device, out);
    disguise(out);
}

static void properties2(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *out) {
    real_properties2(device, out);
    disguise(&out->properties);
}

VkResult vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    return ((PFN_vk_icdNegotiateLoaderICDInterfaceVersion)real(__func__))(version);
}

PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char *name) {
    PFN_vkVoidFunction function = ((PFN_vk_icdGetInstanceProcAddr)real(__func__))(instance, name);
    if (function && !strcmp(name, "vkGetPhysicalDeviceProperties")) {
        real_properties = (PFN_vkGetPhysicalDeviceProperties)function;
        return (PFN_vkVoidFunction)properties;
    }
    if (function && strstr(name, "vkGetPhysicalDeviceProperties2")) {
        real_properties2 = (PFN_vkGetPhysicalDeviceProperties2)function;
        return (PFN_vkVoidFunction)properties2;
    }
    return function;
}
