window.version = import.meta.env.VITE_VERSION;
window.lazy = async () => (await import('./lazy.js')).default;
