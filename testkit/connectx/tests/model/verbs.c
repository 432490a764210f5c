/* What the vendor's tools leave out: errors, waiting, events, and processes that fork or die. */
#include "driver.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static const struct ibv_send_wr SEND = { .opcode = IBV_WR_SEND };
static _Alignas(8) char memory[8192];
static struct ibv_pd *pd;
static struct ibv_mr *mr;

static void start(void)
{
	pd = open_device(0);
	mr = MUST(ibv_reg_mr(pd, memory, sizeof memory, ALL));
}

static void receive(struct ibv_qp *qp, uint64_t id, struct ibv_sge buffer)
{
	struct ibv_recv_wr request = { .wr_id = id, .sg_list = &buffer, .num_sge = 1 }, *bad;
	MUST(!(qp->srq ? ibv_post_srq_recv(qp->srq, &request, &bad) : ibv_post_recv(qp, &request, &bad)));
}

static struct ibv_srq *new_srq(int depth)
{
	return MUST(ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { depth, 1 } }));
}

/* A new queue pair, connected both ways with `peer`. */
static struct ibv_qp *sender_to(struct ibv_qp *peer, int rnr_retry)
{
	struct ibv_qp *qp = new_qp(pd, IBV_QPT_RC, new_cq(pd, NULL), NULL);
	connect_to(qp, 1, peer->qp_num, rnr_retry), connect_to(peer, 1, qp->qp_num, rnr_retry);
	return qp;
}

static int readable(int fd, int milliseconds) { return poll(&(struct pollfd){ fd, POLLIN }, 1, milliseconds); }

static enum ibv_event_type async_event(void)
{
	struct ibv_async_event event;
	MUST(readable(pd->context->async_fd, 0) && !ibv_get_async_event(pd->context, &event));
	ibv_ack_async_event(&event);
	return event.event_type;
}

static void keys(void)
{
	start();
	struct ibv_mr *read_only = MUST(ibv_reg_mr(pd, memory, 64, IBV_ACCESS_REMOTE_READ));
	struct ibv_mr *foreign = MUST(ibv_reg_mr(MUST(ibv_alloc_pd(pd->context)), memory, 64, ALL));
	struct ibv_sge local = part(mr, 128, 8);
	uint32_t key = read_only->rkey;
	MUST(rdma(pd, IBV_WR_RDMA_READ, local, memory + 56, key) == IBV_WC_SUCCESS);
	MUST(rdma(pd, IBV_WR_RDMA_READ, local, memory + 57, key) == IBV_WC_REM_ACCESS_ERR);
	MUST(async_event() == IBV_EVENT_QP_ACCESS_ERR);
	MUST(rdma(pd, IBV_WR_RDMA_WRITE, local, memory, key) == IBV_WC_REM_ACCESS_ERR);
	MUST(rdma(pd, IBV_WR_RDMA_READ, local, memory, foreign->rkey) == IBV_WC_REM_ACCESS_ERR);
	MUST(rdma(pd, IBV_WR_RDMA_READ, part(read_only, 0, 8), memory, mr->rkey) == IBV_WC_LOC_PROT_ERR);
	MUST(rdma(pd, IBV_WR_RDMA_WRITE, part(mr, 0, 0), NULL, 0) == IBV_WC_SUCCESS);
	uint32_t foreign_key = foreign->rkey;
	MUST(!ibv_dereg_mr(foreign) && !ibv_dereg_mr(read_only));
	MUST(rdma(pd, IBV_WR_RDMA_READ, local, memory, key) == IBV_WC_REM_ACCESS_ERR);
	/* Whole keys return, last in first out. Only another iova keeps the old key from the new registration. */
	struct ibv_mr *again = MUST(ibv_reg_mr(pd, memory, 64, ALL));
	struct ibv_mr *moved = MUST(ibv_reg_mr_iova(pd, memory, 64, (uintptr_t)memory + (1ull << 60), ALL));
	MUST(again->rkey == key && moved->rkey == foreign_key);
	MUST(rdma(pd, IBV_WR_RDMA_WRITE, local, memory, key) == IBV_WC_SUCCESS);
	MUST(rdma(pd, IBV_WR_RDMA_WRITE, local, memory, foreign_key) == IBV_WC_REM_ACCESS_ERR);
	MUST(!ibv_reg_mr(pd, (void *)4096, 64, ALL) && errno == EFAULT);
	MUST(!ibv_reg_mr(pd, (void *)&SEND, 8, ALL) && errno == EFAULT);

	size_t size = 5ull << 30;
	char *huge = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	struct ibv_mr *wide = MUST(ibv_reg_mr(pd, huge, size, ALL));
	strcpy(memory + 128, "far");
	MUST(!rdma(pd, IBV_WR_RDMA_WRITE, local, huge + size - 8, wide->rkey) && !strcmp(huge + size - 8, "far"));
	MUST(rdma(pd, IBV_WR_RDMA_WRITE, part(wide, 0, (1 << 30) + 1), huge, wide->rkey) == IBV_WC_LOC_LEN_ERR);
}

static enum ibv_wc_status atomic(enum ibv_wr_opcode opcode, int offset, uint64_t compare_or_add, uint64_t swap)
{
	struct ibv_qp *qp = loopback(pd);
	struct ibv_send_wr request = { .opcode = opcode, .wr.atomic = { (uintptr_t)memory + offset, compare_or_add, swap, mr->rkey } };
	post(qp, request, part(mr, 8, 8));
	return next(qp->send_cq).status;
}

static void atomics(void)
{
	volatile uint64_t *word = (void *)memory, *old = word + 1;
	start();
	*word = 0x1ff;
	MUST(!atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 2, 0) && *old == 0x1ff && *word == 0x201);
	MUST(!atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 0, 7, 9) && *old == 0x201 && *word == 0x201);
	MUST(!atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 0, 0x201, 9) && *old == 0x201 && *word == 9);
	MUST(atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 4, 1, 0) == IBV_WC_REM_INV_REQ_ERR);
}

static void not_ready(void)
{
	struct ibv_wc wc;
	start();
	struct ibv_srq *srq = new_srq(3);
	struct ibv_qp *receiver = new_qp(pd, IBV_QPT_RC, new_cq(pd, NULL), srq), *patient = sender_to(receiver, 7);
	post(patient, SEND, part(mr, 0, 100));
	usleep(50000);
	MUST(!ibv_poll_cq(patient->send_cq, 1, &wc));
	receive(receiver, 5, part(mr, 128, 100));
	MUST(next(receiver->recv_cq).wr_id == 5 && next(patient->send_cq).status == IBV_WC_SUCCESS);

	struct ibv_qp *hasty = sender_to(new_qp(pd, IBV_QPT_RC, receiver->recv_cq, srq), 2);
	post(hasty, SEND, part(mr, 0, 100));
	MUST(next(hasty->send_cq).status == IBV_WC_RNR_RETRY_EXC_ERR);
}

/* Completions are polled in the opposite order to their arrival, which shuffles the free list. */
static void shared_queue(void)
{
	start();
	struct ibv_srq *srq = new_srq(3);
	struct ibv_qp *receivers[2], *senders[2];
	for (int i = 0; i < 2; i++)
		senders[i] = sender_to(receivers[i] = new_qp(pd, IBV_QPT_RC, new_cq(pd, NULL), srq), 0);
	for (int round = 0; round < 50; round++) {
		for (int i = 0; i < 2; i++) {
			receive(receivers[i], 2 * round + i, part(mr, 128 + 64 * i, 64));
			memset(memory, 2 * round + i, 64);
			post(senders[i], SEND, part(mr, 0, round + 1));
			MUST(next(senders[i]->send_cq).status == IBV_WC_SUCCESS);
		}
		for (int i = 1; i >= 0; i--) {
			struct ibv_wc wc = next(receivers[i]->recv_cq);
			MUST(wc.wr_id == 2 * round + i && wc.byte_len == round + 1 && memory[128 + 64 * i + round] == wc.wr_id);
		}
	}
	MUST(!ibv_modify_qp(receivers[0], &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	MUST(async_event() == IBV_EVENT_QP_LAST_WQE_REACHED);
}

/* Prints whether a short message came inside its completion. */
static void scatter(void)
{
	struct mlx5dv_cq dv = { 0 };
	start();
	struct ibv_qp *qp = loopback(pd);
	MUST(!mlx5dv_init_obj(&(struct mlx5dv_obj){ .cq = { qp->recv_cq, &dv } }, MLX5DV_OBJ_CQ));
	strcpy(memory, "short");
	receive(qp, 0, part(mr, 128, 64)), post(qp, SEND, part(mr, 0, 32));
	int inside = !!(((volatile struct mlx5_cqe64 *)dv.buf)->op_own & MLX5_INLINE_SCATTER_32);
	MUST(!strcmp(inside ? dv.buf : memory + 128, "short") && memory[128] == (inside ? 0 : 's'));
	printf("%d", inside);
}

static void errors(void)
{
	start();
	struct ibv_qp *receiver = new_qp(pd, IBV_QPT_RC, new_cq(pd, NULL), NULL);
	MUST(ibv_modify_qp(receiver, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT }, IBV_QP_STATE) == EINVAL);
	struct ibv_qp *sender = sender_to(receiver, 7);
	receive(receiver, 1, part(mr, 0, 64)), receive(receiver, 2, part(mr, 0, 64));
	post(sender, SEND, part(mr, 0, 65)), post(sender, SEND, part(mr, 0, 8));
	MUST(next(sender->send_cq).status == IBV_WC_REM_INV_REQ_ERR && next(sender->send_cq).status == IBV_WC_WR_FLUSH_ERR);
	MUST(next(receiver->recv_cq).status == IBV_WC_LOC_LEN_ERR && next(receiver->recv_cq).status == IBV_WC_WR_FLUSH_ERR);

	struct ibv_qp *waiting = loopback(pd);
	post(waiting, SEND, part(mr, 0, 8));
	MUST(!ibv_modify_qp(waiting, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	MUST(next(waiting->send_cq).status == IBV_WC_WR_FLUSH_ERR);

	sender = sender_to(receiver = new_qp(pd, IBV_QPT_RC, new_cq(pd, NULL), NULL), 7);
	MUST(!ibv_destroy_qp(receiver));
	post(sender, SEND, part(mr, 0, 8));
	MUST(next(sender->send_cq).status == IBV_WC_RETRY_EXC_ERR);
}

static struct ibv_qp *datagram_qp(struct ibv_pd *domain)
{
	struct ibv_qp *qp = new_qp(domain, IBV_QPT_UD, new_cq(domain, NULL), NULL);
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = 7 };
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	attr.qp_state = IBV_QPS_RTR, MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS, MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
	return qp;
}

static void datagrams(void)
{
	start();
	struct ibv_qp *receiver = datagram_qp(pd), *sender = datagram_qp(open_device(1));
	struct ibv_ah *ah = MUST(ibv_create_ah(sender->pd, &(struct ibv_ah_attr){ .dlid = 1, .port_num = 1 }));
	struct ibv_send_wr request = { .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE, .wr.ud = { ah, receiver->qp_num, 7 } };
	post(sender, request, (struct ibv_sge){ (uintptr_t) "early", 6 });
	receive(receiver, 0, part(mr, 0, 64));
	request.wr.ud.remote_qkey = 8, post(sender, request, (struct ibv_sge){ (uintptr_t) "wrong", 6 });
	request.wr.ud.remote_qkey = 7, post(sender, request, (struct ibv_sge){ (uintptr_t) "right", 6 });
	struct ibv_wc wc = next(receiver->recv_cq);
	MUST(wc.byte_len == 46 && wc.slid == 2 && wc.src_qp == sender->qp_num && !strcmp(memory + 40, "right"));
	for (int i = 0; i < 3; i++)
		MUST(next(sender->send_cq).status == IBV_WC_SUCCESS);
}

static void events(void)
{
	struct ibv_send_wr write = { .opcode = IBV_WR_RDMA_WRITE };
	void *cookie;
	start();
	struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(pd->context));
	struct ibv_cq *cq = new_cq(pd, channel);
	struct ibv_qp *qp = new_qp(pd, IBV_QPT_RC, cq, NULL);
	connect_to(qp, 1, qp->qp_num, 7);
	post(qp, write, part(mr, 0, 0));
	MUST(!readable(channel->fd, 0));
	MUST(!ibv_req_notify_cq(cq, 0) && !ibv_req_notify_cq(cq, 0) && readable(channel->fd, 0));
	MUST(!ibv_get_cq_event(channel, &cq, &cookie) && !readable(channel->fd, 0));
	ibv_ack_cq_events(cq, 1), next(cq);
	MUST(!ibv_req_notify_cq(cq, 1));
	post(qp, write, part(mr, 0, 0)), next(cq);
	MUST(!readable(channel->fd, 0) && !ibv_req_notify_cq(cq, 0) && !readable(channel->fd, 0));
	post(qp, write, part(mr, 0, 0));
	MUST(readable(channel->fd, 0) && ibv_destroy_cq(cq) == EBUSY && ibv_dealloc_pd(pd) == EBUSY);

	struct ibv_context *context = pd->context;
	MUST(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq) && !readable(channel->fd, 0) && !ibv_destroy_comp_channel(channel));
	MUST(!ibv_destroy_srq(new_srq(1)) && !ibv_dereg_mr(mr) && !ibv_dealloc_pd(pd) && !ibv_close_device(context));
}

static void overrun(void)
{
	start();
	struct ibv_qp *qp = new_qp(pd, IBV_QPT_RC, MUST(ibv_create_cq(pd->context, 3, NULL, NULL, 0)), NULL);
	connect_to(qp, 1, qp->qp_num, 7);
	for (int i = 0; i < 5; i++) {
		MUST(!readable(pd->context->async_fd, 0));
		post(qp, (struct ibv_send_wr){ .opcode = IBV_WR_RDMA_WRITE }, part(mr, 0, 0));
	}
	MUST(async_event() == IBV_EVENT_CQ_ERR);
}

static void fork_init_first(void) { MUST(!ibv_fork_init()), start(), new_cq(pd, NULL); }
static void fork_init_late(void) { start(), MUST(ibv_fork_init() == EINVAL), new_cq(pd, NULL); }

static void forked_child(void)
{
	start();
	if (!fork())
		close(pd->context->cmd_fd), exit(0);
	wait(NULL);
	MUST(rdma(pd, IBV_WR_RDMA_WRITE, part(mr, 0, 8), memory + 8, mr->rkey) == IBV_WC_SUCCESS);
}

static void forbid_process_vm_calls(void)
{
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 1, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	MUST(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	MUST(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ 5, code }));
}

/* Sends for ever from a new process, every other one in a sandbox. */
static pid_t flood(struct ibv_qp *receiver, int sandboxed)
{
	int up[2], down[2];
	uint32_t number;
	MUST(!pipe(up) && !pipe(down));
	pid_t child = fork();
	if (child) {
		MUST(read(up[0], &number, 4) == 4);
		connect_to(receiver, 1, number, 7);
		MUST(write(down[1], "", 1) == 1);
		close(up[0]), close(up[1]), close(down[0]), close(down[1]);
		return child;
	}
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (sandboxed)
		forbid_process_vm_calls();
	start();
	struct ibv_qp *qp = new_qp(pd, IBV_QPT_RC, new_cq(pd, NULL), NULL);
	connect_to(qp, 1, receiver->qp_num, 7);
	MUST(write(up[1], &qp->qp_num, 4) == 4 && read(down[0], &number, 1) == 1);
	for (;;)
		post(qp, SEND, part(mr, 0, 4096)), MUST(next(qp->send_cq).status == IBV_WC_SUCCESS);
}

/* However its senders die, a shared queue loses no buffer and its completions keep coming. */
static void killed_senders(void)
{
	enum { BUFFERS = 200 };
	struct ibv_wc wc;
	struct ibv_qp *qp;
	uint64_t posted = 0, received = 0;
	start();
	struct ibv_srq *srq = new_srq(BUFFERS);
	struct ibv_cq *cq = new_cq(pd, NULL);
	for (int round = 0; round < 100; round++) {
		qp = new_qp(pd, IBV_QPT_RC, cq, srq);
		while (posted < received + BUFFERS)
			receive(qp, posted++, part(mr, 0, 4096));
		pid_t child = flood(qp, round % 2);
		MUST(next(cq).wr_id == received++);
		usleep(10 * round), kill(child, SIGKILL), wait(NULL);
		while (ibv_poll_cq(cq, 1, &wc))
			MUST(!wc.status && wc.wr_id == received++);
	}
	post(qp, SEND, part(mr, 0, 8));
	do
		wc = next(cq);
	while (wc.status == IBV_WC_SUCCESS);
	MUST(wc.status == IBV_WC_RETRY_EXC_ERR);
}

int main(int argc, char **argv)
{
	SCENARIO(keys);
	SCENARIO(atomics);
	SCENARIO(not_ready);
	SCENARIO(shared_queue);
	SCENARIO(scatter);
	SCENARIO(errors);
	SCENARIO(datagrams);
	SCENARIO(events);
	SCENARIO(overrun);
	SCENARIO(fork_init_first);
	SCENARIO(fork_init_late);
	SCENARIO(forked_child);
	SCENARIO(killed_senders);
	return 2;
}
