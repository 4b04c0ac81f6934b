package llm

import (
	"cmp"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// shownModels bounds the models of one server in status and metrics.
const shownModels = 100

// Describe implements cluster.Feature.
func (*Feature) Describe(d *cluster.Description) {
	for snapshot, status := range d.Pools {
		if p := poolOf(snapshot); p != nil {
			p.describe(status)
		}
	}
}

func (p *pool) describe(status *report.Pool) {
	for member, server := range p.servers {
		reading, models := server.Reading(), server.Listed()
		status.Members[member].Prompts = &report.Prompts{
			Queued:  reading.Queued,
			Sent:    reading.Sent,
			Cached:  reading.Expected,
			Models:  models[:min(len(models), shownModels)],
			Slots:   cmp.Or(p.configuredSlots(member, p.Upstreams()), server.ShownSlots()),
			Running: server.Running(),
		}
	}
	queue := p.queue.Reading()
	status.Queue = &report.Queue{Waiting: queue.Waiting, Waits: queue.Waits, Waited: queue.Waited.Seconds(), Clients: queue.Clients}
}

// noticeLife is how long status shows a refusal.
const noticeLife = time.Minute

// noticeForms has the warning for each cause. Its text takes the model and the servers.
var noticeForms = [...]struct {
	warning *cluster.Warning
	text    string
}{
	modelIsAway: {cluster.NewCondition(), "requests for the model %.80q get 503, because only %s has listed it, which is away or has left the pool; " +
		"start a server with that name. The models of a server that has left are forgotten after a day"},
	listIsMissing: {cluster.NewCondition(), "requests for the model %.80q get 503, because no server lists it and %s has yet to give its list; " +
		"start that server, or drain it"},
	listsDiffer: {cluster.NewCondition(), "requests for the model %.80q get 404, because no server lists it and the lists of %s differ; " +
		"if those are llama-servers with the same model, give them a common --alias"},
	modelIsDropped: {cluster.NewCondition(), "requests for the model %.80q get 404, because %s no longer lists it and the other servers never did; " +
		"give a server that name. It is forgotten after a day"},
	serverIsPassedOver: {cluster.NewCondition(), "requests for the model %.80q go only to the other servers, whatever they run, " +
		"because %s has yet to give its list of models; see that it is up and answers /v1/models"},
}

// notices has the last refusal of each cause, for the log and status.
type notices [len(noticeForms)]atomic.Pointer[notice]

type notice struct {
	text string
	at   time.Time
}

func (n *notices) note(why cause, model string, servers []string) {
	text := fmt.Sprintf(noticeForms[why].text, model, placement.Summary(servers))
	n[why].Store(&notice{text: text, at: time.Now()})
}

// show is for the watcher's rounds.
func (n *notices) show(revision *cluster.Revision, now time.Time) {
	for why := range n {
		if last := n[why].Load(); last != nil {
			revision.Warn(noticeForms[why].warning, now.Sub(last.at) < noticeLife, last.text)
		}
	}
}
