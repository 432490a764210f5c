/* What the weftline provider offers beyond libfabric's own calls. */
#ifndef FI_WEFTLINE_H
#define FI_WEFTLINE_H

#include <rdma/fi_domain.h>

/* The name to give to fi_open_ops, with a domain. */
#define FI_WEFTLINE_DOMAIN_OPS "weftline_domain_ops_1"

struct fi_weftline_domain_ops {
    size_t size;
    /* Drops cached registrations that overlap the range. With WEFTLINE_VERBS_CACHE=invalidate, the host must
     * call it before any range is unmapped or given other pages. Any thread may, in any threading mode.
     * Returns 0 or a negative error. */
    int (*invalidate)(struct fid_domain *domain, const void *start, size_t len);
};

#endif
