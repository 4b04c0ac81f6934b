package consistentring

import (
	"bytes"
	"path/filepath"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/caddyhost"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/copies"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/deploy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// This file is the only place that names all features. A ring gets those that its options ask for, and pays for no other.

// featurePlaceholders are known in every ring, and empty in one that lacks the feature.
var featurePlaceholders = []string{"pin", "version", "previous"}

// addFeatures gives a ring's definition its features. Their order is that in which they describe the ring.
func (s *Selection) addFeatures(ctx caddy.Context, parent *reverseproxy.Handler, o *options) error {
	d, keys := &o.definition, &s.policy.Ring.Keys
	if o.sessions != nil {
		if err := expandPin(&o.sessions.Options); err != nil {
			return err
		}
		standIn := func(dial string) backend.Upstream { return caddyhost.StandIn(dial) }
		sessions := session.New(*o.sessions, o.sources, standIn, d)
		if keys.Browser != source.NoSource {
			browser.New(sessions, o.cookie, keys.Browser, d)
			if err := caddyhost.GuardLaterRoutes(ctx, parent, browser.Guard{}); err != nil {
				return err
			}
		}
	}
	if d.Placement.Versions != nil {
		deploy.New(d)
	}
	if keys.Prompt != source.NoSource {
		folder := filepath.Join(caddy.AppDataDir(), "consistent_ring", "models")
		llm.New(llm.Config{Source: keys.Prompt, Slots: o.slots, RequestLimit: requestLimit, HeaderEdits: caddyhost.HeaderEdits(parent), Folder: folder}, d)
	}
	if namesPrevious := s.config.Mentions(ctx, parent, copies.PreviousPlaceholder); namesPrevious || !o.copies.IsEmpty() {
		copies.New(o.copies, namesPrevious, d)
	}
	return nil
}

// composeRing puts together what a request passes through. It takes the features of
// the revision, which are those of the first proxy if several have the same ring.
//
// Each Reader wraps the one before. So a later feature is asked first for a
// request's backend, and an earlier one first for a better response.
func (s *Selection) composeRing(o options) {
	ring := &s.policy.Ring
	ring.MaxBody = s.maxBody()
	ring.Placeholders = featurePlaceholders
	ring.Read = proxy.ReadKey
	if f := cluster.FeatureOf[*deploy.Feature](ring.Revision); f != nil {
		ring.Read = f.Reader(ring.Read)
	}
	if f := cluster.FeatureOf[*copies.Feature](ring.Revision); f != nil {
		transportFills := s.policy.Proxy != nil && bytes.Contains(s.policy.Proxy.TransportJSON(), []byte(copies.PreviousPlaceholder))
		f.AddProxy(ring.Resender)
		ring.Read = f.Reader(ring.Read, transportFills)
	}
	if f := cluster.FeatureOf[*browser.Feature](ring.Revision); f != nil {
		ring.Read = f.Reader(ring.Read)
	} else if f := cluster.FeatureOf[*session.Feature](ring.Revision); f != nil {
		ring.Read = f.Reader(ring.Read)
	}
	if responses := indexOfSource(o.sources, "responses"); responses != source.NoSource {
		ring.Read = llm.FollowUpReader(responses, ring.Read)
	}
	if f := cluster.FeatureOf[*llm.Feature](ring.Revision); f != nil {
		ring.Read = f.Reader(ring.Read)
		ring.MemoryWait = llm.MemoryWait
	}
	if o.sessions != nil && slices.ContainsFunc(o.sources, source.Source.InBody) {
		ring.NeedsBodyKey = true
		ring.MemoryWait = o.sessions.MemoryWait
	}
}
