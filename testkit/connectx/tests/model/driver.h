/* What the C drivers share. A driver runs the scenario that its argument names, and exits with 1 at a failed check. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/mlx5dv.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(x) ({ typeof(x) value_ = (x); if (!value_) { fprintf(stderr, "line %d: %s (%m)\n", __LINE__, #x); exit(1); } value_; })
#define SCENARIO(name) if (argc == 2 && !strcmp(argv[1], #name)) return name(), 0

enum {
	ALL = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
	DEPTH = 64,
};

/* Opens a device and gives a protection domain on it. */
static inline struct ibv_pd *open_device(int index)
{
	struct ibv_device **devices = MUST(ibv_get_device_list(NULL));
	struct ibv_context *context = MUST(ibv_open_device(devices[index]));
	ibv_free_device_list(devices);
	return MUST(ibv_alloc_pd(context));
}

static inline struct ibv_cq *new_cq(struct ibv_pd *pd, struct ibv_comp_channel *channel)
{
	return MUST(ibv_create_cq(pd->context, 4 * DEPTH - 1, NULL, channel, 0));
}

static inline struct ibv_qp *new_qp(struct ibv_pd *pd, enum ibv_qp_type type, struct ibv_cq *cq, struct ibv_srq *srq)
{
	struct ibv_qp_init_attr attr = { .send_cq = cq, .recv_cq = cq, .srq = srq, .qp_type = type,
					 .cap = { DEPTH, srq ? 0 : DEPTH, 2, srq ? 0 : 2, 128 } };
	return MUST(ibv_create_qp(pd, &attr));
}

static inline void connect_to(struct ibv_qp *qp, int lid, uint32_t peer, int rnr_retry)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL, .dest_qp_num = peer,
				    .path_mtu = IBV_MTU_4096, .ah_attr = { .dlid = lid, .port_num = 1 }, .timeout = 14,
				    .retry_cnt = 6, .rnr_retry = rnr_retry, .min_rnr_timer = 12, .max_rd_atomic = 1,
				    .max_dest_rd_atomic = 1 };
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
					       IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

/* A queue pair connected to itself, with a completion queue of its own. */
static inline struct ibv_qp *loopback(struct ibv_pd *pd)
{
	struct ibv_port_attr port;
	struct ibv_qp *qp = new_qp(pd, IBV_QPT_RC, new_cq(pd, NULL), NULL);
	MUST(!ibv_query_port(pd->context, 1, &port));
	connect_to(qp, port.lid, qp->qp_num, 7);
	return qp;
}

static inline struct ibv_sge part(struct ibv_mr *mr, size_t offset, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)mr->addr + offset, length, mr->lkey };
}

static inline void post(struct ibv_qp *qp, struct ibv_send_wr request, struct ibv_sge local)
{
	struct ibv_send_wr *bad;
	request.sg_list = &local, request.num_sge = 1, request.send_flags |= IBV_SEND_SIGNALED;
	MUST(!ibv_post_send(qp, &request, &bad));
}

static inline struct ibv_wc next(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	while (!ibv_poll_cq(cq, 1, &wc))
		sched_yield();
	return wc;
}

/* Reads or writes on a new loopback connection, and gives the outcome. */
static inline enum ibv_wc_status rdma(struct ibv_pd *pd, enum ibv_wr_opcode opcode, struct ibv_sge local,
				      const void *address, uint32_t rkey)
{
	struct ibv_qp *qp = loopback(pd);
	post(qp, (struct ibv_send_wr){ .opcode = opcode, .wr.rdma = { (uintptr_t)address, rkey } }, local);
	return next(qp->send_cq).status;
}
