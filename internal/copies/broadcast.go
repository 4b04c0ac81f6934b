package copies

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
)

var errBehind = errors.New("it has yet to get earlier broadcasts")

// broadcast sends a request to all caches, keeps it for those that miss it, and returns the client's response.
func (r *request) broadcast(targets []target) *http.Response {
	// A client that hangs up must not leave some caches purged and others not.
	ctx, cancel := context.WithCancel(context.WithoutCancel(r.Context))
	defer func() {
		// The response that the client gets lasts as long as its request.
		context.AfterFunc(r.Context, cancel)
	}()
	body := r.newRecording()
	defer body.close()

	copies := r.broadcastTransfers(ctx, targets)
	r.runCopies(copies, body)
	if refusal := findRefusal(copies); refusal != nil {
		return r.refuse(copies, refusal)
	}
	r.keep(copies, body, true)
	if r.Body.IsEmpty() && r.cachesFillEachOther() {
		r.repeat(ctx, copies)
	}
	chosen := copies[max(slices.IndexFunc(copies, (*transfer).succeeded), 0)]
	return r.conclude(copies, chosen, describeFailures(copies, (*transfer).isDone))
}

// broadcastTransfers prepares a copy for each cache. It sends none that would only wait, or would overtake an earlier broadcast.
func (r *request) broadcastTransfers(ctx context.Context, targets []target) (copies []*transfer) {
	backlogs := r.feature.backlogs
	// This wait also slows a flood of broadcasts down, with which a cache could otherwise never catch up.
	backlogs.awaitReplays(r.Context, r.Pool, time.Now().Add(briefWait))
	for _, to := range targets {
		switch {
		case isUnreachable(r.Pool, to.member):
			copies = append(copies, unsentTransfer(to, errAway))
		case backlogs.hasKept(r.Pool, to.member):
			copies = append(copies, unsentTransfer(to, errBehind))
		default:
			c := r.newTransfer(ctx, to)
			c.canBeReplayed = true
			copies = append(copies, c)
		}
	}
	return copies
}

// isDone reports whether a cache has taken a broadcast. One that had no entry is as good as one that has dropped it.
func isDone(o proxy.Outcome) bool { return o.Status()/100 == 2 || o.Status() == http.StatusNotFound }

// isMissed reports whether a cache could not take a broadcast just then, as opposed to taking or refusing it.
func isMissed(o proxy.Outcome) bool {
	if o.Blameless && o.Unsent {
		// The request itself has made the handshake fail, and would do so again.
		return false
	}
	status := o.Status()
	return o.Err != nil || status >= http.StatusInternalServerError || status == http.StatusRequestTimeout || status == http.StatusTooManyRequests
}

func (t *transfer) isDone() bool { return isDone(t.Outcome) }

// findRefusal returns a copy that shows the broadcast itself to be at fault, or nil. No cache has acted on such a one.
func findRefusal(copies []*transfer) *transfer {
	if slices.ContainsFunc(copies, (*transfer).succeeded) {
		return nil
	}
	noneIsDone := !slices.ContainsFunc(copies, (*transfer).isDone)
	allAgree := areAlike(copies)
	for _, c := range copies {
		isServerError := c.Result == backend.ServerError && noneIsDone
		if !c.isDone() && (!isMissed(c.Outcome) || allAgree || isServerError) {
			return c
		}
	}
	return nil
}

// refuse gives the client a refusal that all caches which have responded agree on, such as 403, and else an error.
func (r *request) refuse(copies []*transfer, refusal *transfer) *http.Response {
	responded := slices.DeleteFunc(slices.Clone(copies), func(c *transfer) bool { return c.Err != nil })
	if refusal.Err == nil && areAlike(responded) {
		return r.conclude(copies, refusal, nil)
	}
	return r.conclude(copies, nil, describeFailures(copies, (*transfer).isDone))
}

// repeat sends a broadcast once more to the caches that have taken it, since one that was purged first may have
// filled itself again from one that was not yet. A copy that fails this time takes the place of the first.
func (r *request) repeat(ctx context.Context, copies []*transfer) {
	var again []*transfer
	var places []int
	r.feature.state.awaitFills(ctx, time.Now().Add(proxy.SpareTimeout))
	for i, c := range copies {
		if c.isDone() {
			next := r.newTransfer(ctx, c.target)
			next.canBeReplayed = true
			again = append(again, next)
			places = append(places, i)
		}
	}
	r.runCopies(again, nil)
	r.keep(again, nil, false)
	// conclude counts the first copies.
	r.feature.state.copies.Add(uint64(len(again)))
	for i, next := range again {
		if next.isDone() {
			next.Discard()
			continue
		}
		copies[places[i]].Discard()
		copies[places[i]] = next
	}
}

// keep adds a broadcast to the backlogs of the caches that have missed it. With forUnlisted, those include the caches that are not in the pool.
func (r *request) keep(copies []*transfer, body *recording, forUnlisted bool) {
	backlogs := r.feature.backlogs
	var missedBy []string
	if forUnlisted {
		missedBy = backlogs.unlisted(r.Pool)
	}
	for _, c := range copies {
		if isMissed(c.Outcome) {
			missedBy = append(missedBy, r.Pool.Table.Addresses[c.target.member])
		}
	}
	if missedBy == nil {
		return
	}
	isProven := slices.ContainsFunc(copies, (*transfer).isDone)
	content, err := body.await()
	switch {
	case err == nil:
		backlogs.add(r.Pool, missedBy, r.save(content, isProven))
	case errors.Is(err, errTooLarge) && isProven:
		backlogs.add(r.Pool, missedBy, nil)
	}
}

// save returns the request in a form that outlasts it.
func (r *request) save(body []byte, isProven bool) *keptBroadcast {
	k := &keptBroadcast{
		request:   r.BareRequest(context.Background()),
		body:      bytes.Clone(body),
		origin:    r.Ring.Resender.SaveOrigin(r.Context),
		proxyName: r.Ring.Resender.Name(),
		isProven:  isProven,
	}
	k.size = len(k.request.Host) + len(k.request.URL.RequestURI()) + len(body)
	for field, lines := range k.request.Header {
		for _, line := range lines {
			k.size += len(field) + len(line)
		}
	}
	return k
}
