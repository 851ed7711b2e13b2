// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
/* The ioctls with which i915 and Xe list their memory regions, on the kernel's own structures. */
#include <linux/uaccess.h>
#include <linux/version.h>
#include <drm/drm_file.h>
#include <drm/drm_ioctl.h>
#include <uapi/drm/i915_drm.h>
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 8, 0)
#include <uapi/drm/xe_drm.h>
#endif

#include "lab_gpu.h"

static long i915_query(void __user *argument)
{
	struct { struct drm_i915_query_memory_regions head; struct drm_i915_memory_region_info regions[2]; } answer = {
		.head.num_regions = 2,
		.regions = {
			{ { I915_MEMORY_CLASS_SYSTEM }, .probed_size = SZ_2G, .unallocated_size = SZ_2G },
			{ { I915_MEMORY_CLASS_DEVICE }, .probed_size = VRAM_BYTES,
			  .unallocated_size = VRAM_BYTES - VRAM_USED_BYTES * perfmon_capable() },
		},
	};
	struct drm_i915_query query;
	struct drm_i915_query_item item;

	if (copy_from_user(&query, argument, sizeof(query)) || query.num_items != 1 || query.flags ||
	    copy_from_user(&item, u64_to_user_ptr(query.items_ptr), sizeof(item)))
		return -EINVAL;
	if (item.query_id != DRM_I915_QUERY_MEMORY_REGIONS || item.flags || (item.length && item.length < sizeof(answer)))
		item.length = -EINVAL;
	else if (item.length && copy_to_user(u64_to_user_ptr(item.data_ptr), &answer, sizeof(answer)))
		item.length = -EFAULT;
	else
		item.length = sizeof(answer);
	return copy_to_user(u64_to_user_ptr(query.items_ptr), &item, sizeof(item)) ? -EFAULT : 0;
}

#ifdef DRM_IOCTL_XE_DEVICE_QUERY
static long xe_query(void __user *argument)
{
	struct { u32 count, pad; struct drm_xe_mem_region regions[2]; } answer = {
		.count = 2,
		.regions = {
			{ DRM_XE_MEM_REGION_CLASS_SYSMEM, 0, SZ_4K, SZ_2G, SZ_1M },
			{ DRM_XE_MEM_REGION_CLASS_VRAM, 1, SZ_64K, VRAM_BYTES, VRAM_USED_BYTES },
		},
	};
	struct drm_xe_device_query query;

	if (copy_from_user(&query, argument, sizeof(query)) || query.extensions ||
	    query.query != DRM_XE_DEVICE_QUERY_MEM_REGIONS || (query.size && query.size != sizeof(answer)))
		return -EINVAL;
	if (query.size)
		return copy_to_user(u64_to_user_ptr(query.data), &answer, sizeof(answer)) ? -EFAULT : 0;
	query.size = sizeof(answer);
	return copy_to_user(argument, &query, sizeof(query)) ? -EFAULT : 0;
}
#endif

long lab_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	struct drm_file *drm_file = file->private_data;
	struct lab_gpu *gpu = drm_file->minor->dev->dev_private;

	if (!gpu->xe && command == DRM_IOCTL_I915_QUERY)
		return i915_query((void __user *)argument);
#ifdef DRM_IOCTL_XE_DEVICE_QUERY
	if (gpu->xe && command == DRM_IOCTL_XE_DEVICE_QUERY)
		return xe_query((void __user *)argument);
#endif
	return drm_ioctl(file, command, argument);
}
