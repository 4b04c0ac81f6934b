package cluster

import (
	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// NoteCopies counts a request that went to several backends. failures says of each that has failed which it is, and why.
func (r *Revision) NoteCopies(method string, key ring.Key, copies int, failures []string) {
	c := r.cluster
	c.copies.Add(uint64(copies))
	c.failedCopies.Add(uint64(len(failures)))
	if failures == nil {
		return
	}
	fields := []zap.Field{zap.String("method", method), zap.Int("copies", copies), zap.Strings("failed", failures), zap.String("key_hash", report.FormatHash(key.Hash()))}
	if r.LogKeys {
		fields = append(fields, optional("key", balance.Excerpt(key.Text())))
	}
	r.log.Error("copies failed", fields...)
}
